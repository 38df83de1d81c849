"""The plug-in's handling of lengths, layouts and results, with fake kernels on the CPU. A GPU runs the same tests."""

import ctypes
import subprocess
from pathlib import Path

import fake_kernels
import pytest
import torch
from contract import test_borrowed
from contract.calls import Target, dense, fetch, launch, random_batch, to_device
from contract.formula import check
from contract.test_borrowed import (  # noqa: F401
    test_a_row_of_nan_has_an_lse_of_nan,
    test_bad_values_give_nan_in_their_sequence_alone,
    test_decreasing_queries_give_nan,
    test_dense_and_packed_calls_are_accepted,
    test_hints_make_no_difference,
    test_keys_left_of_every_window_may_be_nan,
    test_linked_gives_the_s_dmask_that_its_output_used,
    test_linked_spoils_a_sequence_that_s_dmask_has_no_room_for,
    test_linked_takes_paged_queries_that_see_no_key,
    test_linked_takes_pages_and_aten_says_that_it_does_not,
    test_padding_is_zero,
)

import harken

CHECKOUT = Path(__file__).resolve().parents[2]
PLUGIN = CHECKOUT / "plugins" / "torch"
OPERATORS = {
    "aten": fake_kernels.flash_attention_forward,
    "musa": fake_kernels.with_heads_first,
    "old_rocm": fake_kernels.without_groups,
}
VARLEN = (
    "varlen(Tensor q, Tensor k, Tensor v, Tensor starts_q, Tensor starts_k, Tensor used_k, int most_q, int most_k,"
    " float scale, int left, int right, Tensor? table, Tensor? slopes, float softcap, float dropout_p, bool shows_mask)"
    " -> (Tensor, Tensor, Tensor)"
)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path, folder = tmp_path_factory.mktemp("fakes") / "on_cpu.so", Path(torch.__file__).parent
    # As one source, so that PyTorch's headers are read once.
    sources = [f"-include{source}" for source in sorted(PLUGIN.glob("src/*.cpp")) if source.stem != "plugin"]
    includes = [f"-I{CHECKOUT}/include", f"-I{CHECKOUT}/src", f"-isystem{folder}/include"]
    libraries = [f"-L{folder}/lib", "-lc10", "-ltorch_cpu"]
    flags = ["-std=c++20", "-shared", "-fPIC", f'-DHARKEN_VERSION="{harken.__version__}"', "-o", path]
    subprocess.run(["c++", *flags, *includes, *sources, PLUGIN / "tests" / "on_cpu.cpp", *libraries], check=True)
    harken.load_plugin(path)
    return ctypes.CDLL(str(path))


@pytest.fixture
def on_fake(library, monkeypatch):
    """Gives the target of one of on_cpu.cpp's providers."""
    monkeypatch.setenv("HARKEN_FLASH_ATTN_LIBRARY", library._name)
    hook = ctypes.c_void_p.in_dll(library, "before_kernel")

    def run_bad(target, good, bad):
        call = to_device(target, good)
        changed = [name for name in bad if bad[name] is not good[name]]
        spoil = ctypes.CFUNCTYPE(None)(lambda: [call[name].copy_(bad[name]) for name in changed])
        hook.value = ctypes.cast(spoil, ctypes.c_void_p).value
        try:
            return fetch(*harken.flash_attn_varlen_func(**call, return_softmax_lse=True)[:2])
        finally:
            hook.value = None

    monkeypatch.setattr(test_borrowed, "run_bad", run_bad)
    with (
        torch.library._scoped_library("fake_flash_attn", "FRAGMENT") as flash,
        torch.library._scoped_library("aten", "IMPL") as aten,
    ):
        flash.define(VARLEN)
        flash.impl("varlen", fake_kernels.varlen, "CPU")

        def target_of(provider):
            if provider in OPERATORS:
                aten.impl("_flash_attention_forward", OPERATORS[provider], "CPU")
            return Target(provider, "cpu", torch.bfloat16)

        yield target_of


@pytest.fixture(params=["aten", "linked"])
def borrowed(request, on_fake):
    return on_fake(request.param)


@pytest.fixture
def linked(on_fake):
    return on_fake("linked")


@pytest.mark.parametrize("lengths", [(4, 4), (9, 30)], ids=["as-many-as-heads", "others"])
def test_moore_threads_operator_gets_heads_first(on_fake, lengths):
    musa = on_fake("musa")
    batch = random_batch(musa, [lengths] * 2, heads=(4, 4))
    check(musa, batch, dense(batch))


def test_an_old_pytorch_for_rocm_gets_no_groups_and_is_not_asked_for_lse(on_fake):
    rocm = on_fake("old_rocm")
    call = to_device(rocm, dense(random_batch(rocm, [(9, 30)] * 2)) | {"out": None})
    torch.testing.assert_close(
        harken.flash_attn_func(**call), harken.flash_attn_func(**call | {"provider": "reference"})
    )
    with pytest.raises(harken.Unsupported, match="no lse"):
        launch(call)
