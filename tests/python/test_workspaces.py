"""Who gets which workspace, with addresses standing in for device memory."""

import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from harken._workspace import MOST_KEPT_BYTES, PER_THREAD_STREAM, Workspaces

EAGER = 0


class FakeMemory:
    addresses = itertools.count(1)

    def __init__(self, device, size):
        self.device, self.size, self.address = device, size, next(self.addresses)

    def data_ptr(self):
        return self.address


@pytest.fixture
def workspaces():
    return Workspaces(FakeMemory)


@pytest.fixture
def use(workspaces):
    def whole_call(*request):
        workspace = workspaces.take(*request)
        workspaces.give_back(workspace)
        return workspace

    return whole_call


def test_eager_calls_reuse_one_for_each_device_while_it_is_large_enough(use):
    first, second = (use(device, 7, EAGER, 100) for device in (0, 1))
    assert (first.memory.device, second.memory.device, first.address) == (0, 1, first.memory.address)
    assert use(0, 7, EAGER, 100) is use(0, 7, EAGER, 1) is first
    larger = use(0, 7, EAGER, 101)
    assert larger.memory.size == 101
    assert use(0, 7, EAGER, 100) is larger


def test_streams_graphs_and_calls_under_way_share_none(workspaces, use):
    first = use(0, 7, EAGER, 100)
    others = [use(0, 7, 1, 100), use(0, 7, 2, 100)]
    assert workspaces.take(0, 7, EAGER, 100) is first
    others += [use(0, 7, EAGER, 100), use(0, 8, EAGER, 100)]
    assert len({workspace.address for workspace in [first, *others]}) == 5


def test_only_the_last_modest_eager_one_is_kept(use):
    calls = [(7, EAGER, MOST_KEPT_BYTES + 1), (7, EAGER, 100), (8, EAGER, 100), (8, 1, 100)]
    memories = [weakref.ref(use(0, *call).memory) for call in calls]
    assert [memory() is not None for memory in memories] == [False, False, True, False]


def test_an_idle_thread_keeps_none(use):
    with ThreadPoolExecutor(1) as thread:
        memory = thread.submit(lambda: weakref.ref(use(0, 7, EAGER, 100).memory)).result()
        use(0, 8, EAGER, 100)
        assert memory() is None


def test_the_per_thread_stream_gets_one_only_in_a_capture(workspaces):
    assert workspaces.take(0, PER_THREAD_STREAM, EAGER, 100) is None
    assert workspaces.take(0, PER_THREAD_STREAM, 1, 100).size == 100
