"""Tensors from PyTorch, NumPy and other DLPack producers are read as they are, or refused with the reason."""

import sys
import weakref
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch_calls import LENGTHS, NAMES, make

import harken
from harken import flash_attn_func
from harken._frameworks import framework_of


class Foreign:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **request):
        return self.array.__dlpack__(**request)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class ForeignBeforeVersion1(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


@pytest.fixture
def x():
    return np.random.default_rng(0).standard_normal((2, 5, 2, 8), np.float32)


@pytest.fixture(params=["exchange-api", "older-pytorch"])
def tensor(request, x, monkeypatch):
    if request.param == "older-pytorch":
        monkeypatch.setattr(framework_of(torch.Tensor), "exchange", None)
    return torch.from_numpy(x)


def self_attention(x, **options):
    return flash_attn_func(x, x, x, **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_numpy_and_pytorch_agree_and_each_gets_its_own_kind(x, tensor, dtype):
    out, lse = self_attention(x.astype(dtype), return_softmax_lse=True)
    torch_out, torch_lse = self_attention(tensor.to(getattr(torch, np.dtype(dtype).name)), return_softmax_lse=True)
    assert (type(out), out.dtype, type(lse), lse.dtype) == (np.ndarray, dtype, np.ndarray, np.float32)
    np.testing.assert_array_equal(out.astype(np.float32), torch_out.float().numpy())
    np.testing.assert_array_equal(lse, torch_lse.numpy())


def test_frameworks_mix(x, tensor):
    np.testing.assert_array_equal(flash_attn_func(tensor, x, Foreign(x)).numpy(), self_attention(x))
    np.testing.assert_array_equal(flash_attn_func(x, tensor, Foreign(x)), self_attention(x))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    "view",
    [np.flip, np.asfortranarray, lambda x: x[:, ::-2], lambda x: np.broadcast_to(x[:1, :, :1], x.shape)],
    ids=["reversed", "fortran", "stepped", "broadcast-and-read-only"],
)
def test_numpy_views(x, view, dtype):
    x = view(x.astype(dtype))
    np.testing.assert_array_equal(self_attention(x), self_attention(x.copy(order="C")))


def test_out_may_have_negative_strides(x):
    out = np.flip(np.full_like(x, np.nan))
    assert self_attention(x, out=out) is out
    np.testing.assert_array_equal(out, self_attention(x))


@pytest.mark.parametrize("wrap", [np.asarray, Foreign])
def test_a_read_only_out_is_refused(x, wrap):
    out = np.zeros_like(x)
    out.flags.writeable = False
    with pytest.raises(harken.InvalidArgument, match="out is read-only"):
        self_attention(x, out=wrap(out))
    assert not out.any()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x.astype(x.dtype.newbyteorder()), "byte order"),
        (lambda x: x.astype(np.dtype(ml_dtypes.bfloat16).newbyteorder()), "byte order"),
        (lambda x: x.astype(np.float64), "dtype float64"),
        (lambda x: x.astype(np.uint16), "dtype uint16"),
        (lambda x: x.astype(bool), "dtype bool"),
        (lambda x: x.astype(object), "dtype object"),
        (lambda x: x.astype(ml_dtypes.float8_e5m2fnuz), "dtype float8_e5m2fnuz"),
        (lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape), "addresses"),
        (lambda x: np.ma.masked_less(x, 0), "masked"),
        (lambda x: x[None], r"shape \[1, 2, 5, 2, 8\]"),
    ],
)
def test_arrays_that_would_be_misread_are_refused(x, spoil, message):
    with pytest.raises(harken.InvalidArgument, match=f"^k .*{message}"):
        flash_attn_func(x, spoil(x), x)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: torch.complex(x, x).conj().imag, "lazily negated"),
        (lambda x: torch.complex(x, x), "dtype complex64"),
        (lambda x: x.to(torch.float8_e4m3fnuz), "dtype float8_e4m3fnuz"),
        (lambda x: x.to_sparse(), "cannot be read in place"),
        (lambda x: x.to("meta"), "cannot be read in place"),
    ],
)
def test_tensors_that_would_be_misread_are_refused(tensor, spoil, message):
    with pytest.raises(harken.InvalidArgument, match=f"^k .*{message}"):
        flash_attn_func(tensor, spoil(tensor), tensor)


def cut_short(x, kept_share):
    """A slice with an offset, so that its address is not null even without memory."""
    whole = torch.stack([x.detach()] * 2)
    view = whole[1].requires_grad_(x.requires_grad)
    whole.untyped_storage().resize_(int(whole.nbytes * kept_share))
    return view


HOLLOW = {
    "freed": (partial(cut_short, kept_share=0), "has a storage of 0 bytes"),
    "shortened": (partial(cut_short, kept_share=0.999), r"has a storage of \d+ bytes"),
    "negated": (torch._neg_view, "is a lazily negated view"),
    "zeros": (lambda x: torch._efficientzerotensor((2, *x.shape), dtype=x.dtype)[1], "is a zero tensor"),
}


@pytest.mark.usefixtures("tensor")
@pytest.mark.parametrize("kind", HOLLOW)
@pytest.mark.parametrize("call", NAMES)
def test_any_tensor_whose_memory_lacks_its_values_is_refused(call, kind):
    (function, keywords), (spoil, complaint) = make(call, LENGTHS[-1]), HOLLOW[kind]
    for name, x in keywords.items():
        if torch.is_tensor(x) and x.ndim:
            with pytest.raises(harken.InvalidArgument, match=f"^{name} {complaint}"):
                function(**keywords | {name: spoil(x)})


def test_plain_tensors_are_checked_without_python(monkeypatch):
    """Else a new PyTorch would make every call slow, and nothing would tell."""
    for method in ("check", "mark_written"):
        monkeypatch.setattr(framework_of(torch.Tensor), method, None)
    x, out = torch.ones(1, 2, 1, 8), torch.zeros(1, 2, 1, 8)
    assert torch.equal(self_attention(x, out=out), x)
    assert out._version == 1


def test_a_storage_freed_before_the_backward_pass_is_refused(tensor):
    k = torch.stack([tensor] * 2)
    out = flash_attn_func(tensor.requires_grad_(), k[1], k[1])
    k.untyped_storage().resize_(0)
    with pytest.raises(harken.InvalidArgument, match=r"^k has a storage of 0 bytes"):
        out.sum().backward()


def test_an_operator_resolves_a_negated_view_and_refuses_a_freed_one(tensor):
    with torch.autograd.profiler.profile():
        assert torch.equal(self_attention(torch._neg_view(tensor)), self_attention(-tensor))
        with pytest.raises(harken.InvalidArgument, match=r"^q has a storage of 0 bytes"):
            self_attention(cut_short(tensor, 0))


class Wrapper(torch.Tensor):
    """Like DTensor, it has a shape and an offset but no memory."""

    def __new__(cls, like):
        return cls._make_wrapper_subclass(cls, like.shape, like.stride(), storage_offset=64, dtype=like.dtype)

    @classmethod
    def __torch_dispatch__(cls, *_):
        return NotImplemented


def call_with_everything(tensor):
    q, k, v = (tensor[0] * factor for factor in (1, 2, 3))
    starts = torch.tensor([0, 2, len(q)], dtype=torch.int32)
    call = {"q": q, "k": k, "v": v, "out": torch.zeros_like(q), "alibi_slopes": torch.ones(2)}
    return call | {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": 3, "max_seqlen_k": 3}


@pytest.mark.parametrize("name", ["q", "k", "out", "alibi_slopes", "cu_seqlens_k"])
def test_a_subclass_without_memory_is_refused(tensor, name):
    call = call_with_everything(tensor)
    with pytest.raises(harken.InvalidArgument, match=f"^{name} is of type Wrapper, which cannot be read in place"):
        harken.flash_attn_varlen_func(**call | {name: Wrapper(call[name])})


@pytest.mark.parametrize("name", ["q", "k", "out", "alibi_slopes", "cu_seqlens_k"])
def test_a_collective_s_result_is_waited_for(tensor, name):
    call = call_with_everything(tensor)
    pending = AsyncCollectiveTensor(torch.stack([call[name]] * 2))[1]
    assert not pending.completed
    found = harken.flash_attn_varlen_func(**call | {name: pending})
    assert pending.completed
    assert torch.equal(found, harken.flash_attn_varlen_func(**call))


@pytest.mark.parametrize("name", ["out", "alibi_slopes"])
def test_a_gradient_is_refused_only_where_it_would_be_lost(tensor, name):
    call = {"q": tensor, "k": tensor, "v": tensor, "out": torch.zeros_like(tensor)}
    call |= {"alibi_slopes": torch.ones(2), "learnable_sink": torch.ones(2)}
    want = flash_attn_func(**call).clone()
    call[name] = torch.nn.Parameter(call[name])
    with pytest.raises(harken.Unsupported, match=f"^{name} requires a gradient"):
        flash_attn_func(**call)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert torch.equal(flash_attn_func(**call), want)


@pytest.mark.parametrize("producer", [Foreign, ForeignBeforeVersion1])
def test_another_producer_works_with_out(x, producer):
    out = producer(np.full_like(x, np.nan))
    assert self_attention(producer(x), out=out) is out
    np.testing.assert_array_equal(out.array, self_attention(x))


class SaysItIsReadOnly(ForeignBeforeVersion1):
    @property
    def __array_interface__(self):
        return self.array.__array_interface__ | {"data": (self.array.ctypes.data, True)}


class FromJaxlib(ForeignBeforeVersion1):
    __module__ = "jaxlib._jax"


def from_jax(array):
    return pytest.importorskip("jax.numpy").array(array)


@pytest.mark.parametrize("producer", [SaysItIsReadOnly, FromJaxlib, from_jax])
def test_an_immutable_producer_is_read_but_never_written(x, producer):
    frozen, new, cache = producer(x.copy()), x[:, :1] + 1, x.copy()
    writes = {
        "out": lambda: self_attention(x, out=frozen),
        "v_cache": lambda: harken.flash_attn_with_kvcache(new, cache, frozen, new, new, cache_seqlens=0),
        "value_cache": lambda: harken.reshape_and_cache_flash(new[0], new[0], cache, frozen, np.int32([0])),
    }
    for name, write in writes.items():
        with pytest.raises(harken.InvalidArgument, match=f"^{name} is read-only"):
            write()
    np.testing.assert_array_equal(cache, x)
    np.testing.assert_array_equal(harken.flash_attn_with_kvcache(x, frozen, frozen), self_attention(x))


def test_another_producer_needs_out_and_gets_no_lse(x):
    with pytest.raises(harken.InvalidArgument, match="out is needed"):
        self_attention(Foreign(x))
    with pytest.raises(harken.Unsupported, match="lse"):
        self_attention(Foreign(x), out=np.empty_like(x), return_softmax_lse=True)


def test_a_producer_on_a_gpu_is_asked_for_the_default_stream(x):
    class OnGpu(Foreign):
        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, stream, **_):
            raise BufferError(f"asked for stream {stream}")

    with pytest.raises(harken.InvalidArgument, match="q cannot be read in place: asked for stream 1"):
        self_attention(OnGpu(x))


def test_no_reference_outlives_a_call(x, tensor):
    before = sys.getrefcount(x), sys.getrefcount(tensor)
    result = weakref.ref(flash_attn_func(x, Foreign(x), tensor))
    with pytest.raises(harken.InvalidArgument):
        flash_attn_func(tensor, ForeignBeforeVersion1(x), None)
    assert (sys.getrefcount(x), sys.getrefcount(tensor)) == before
    assert result() is None
