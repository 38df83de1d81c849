"""A call of every public function at any length, and the checks that the CPU and GPU tests of PyTorch share."""

from functools import partial

import pytest
import torch
from torch._inductor import config as inductor_config
from torch._inductor.utils import run_and_get_code
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import harken
from harken import _native

# No other size of a call equals one of these, or the compiler would take the two to be equal for good.
LENGTHS = (37, 150, 23)
HEADS, KV_HEADS, HEAD_SIZE, PAGE_SIZE = 4, 2, 64, 16
SAME_BITS = {"deterministic": True}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    # Inductor would first spend many seconds on starting workers, and on trying out the CPU's instruction sets.
    with inductor_config.patch({"compile_threads": 1, "cpp.vec_isa_ok": False}):
        yield


class Calls:
    """Each public method gives a function and its keywords, with the same values every time."""

    def __init__(self, length, device="cpu"):
        self._length, self._device = length, device
        self._generator = torch.Generator().manual_seed(length)

    def _random(self, *shape, dtype=torch.bfloat16):
        return torch.randn(shape, generator=self._generator).to(self._device, dtype)

    def _leaf(self, *shape, **options):
        return self._random(*shape, **options).requires_grad_()

    def _integers(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self._device)

    def _starts(self):
        return self._integers([0, 5, self._length])

    def _lengths(self):
        longest = self._length - 5
        return {
            "cu_seqlens_q": self._starts(),
            "cu_seqlens_k": self._starts(),
            "max_seqlen_q": longest,
            "max_seqlen_k": longest,
        }

    def _pages(self, *names):
        return {name: self._random(self._length + 1, PAGE_SIZE, KV_HEADS, HEAD_SIZE) for name in names}

    def _table(self):
        return self._integers([list(range(10)), list(range(19, 9, -1))])

    def _caches(self):
        return {name: self._random(2, self._length + 7, KV_HEADS, HEAD_SIZE) for name in ("k_cache", "v_cache")}

    def _new_tokens(self):
        return {name: self._random(2, 1, HEADS if name == "q" else KV_HEADS, HEAD_SIZE) for name in "qkv"}

    def dense(self):
        return harken.flash_attn_func, {
            "q": self._leaf(2, self._length, HEADS, HEAD_SIZE),
            "k": self._leaf(2, self._length + 3, KV_HEADS, HEAD_SIZE),
            "v": self._leaf(2, self._length + 3, KV_HEADS, HEAD_SIZE // 2),
            "learnable_sink": self._leaf(HEADS),
            "alibi_slopes": self._random(HEADS, dtype=torch.float32).abs(),
            "softmax_scale": 0.2,
            "softcap": 20.0,
            "window_size": (11, 9),
            "return_softmax_lse": True,
            **SAME_BITS,
        }

    def qkvpacked(self):
        qkv = self._leaf(2, self._length, 3, HEADS, HEAD_SIZE)
        return harken.flash_attn_qkvpacked_func, {"qkv": qkv, "causal": True, "invariance": "token", **SAME_BITS}

    def kvpacked(self):
        q, kv = self._leaf(2, self._length, HEADS, HEAD_SIZE), self._leaf(2, self._length, 2, KV_HEADS, HEAD_SIZE)
        return harken.flash_attn_kvpacked_func, {"q": q, "kv": kv, "return_attn_probs": True, **SAME_BITS}

    def padded(self):
        qkv = {name: self._leaf(2, self._length, HEADS if name == "q" else KV_HEADS, HEAD_SIZE) for name in "qkv"}
        used = {"seqused_q": self._integers([self._length, 9]), "seqused_k": self._integers([4, self._length - 5])}
        return harken.flash_attn_func, qkv | used | {"causal": True} | SAME_BITS

    def varlen(self):
        qkv = {name: self._leaf(self._length, HEADS if name == "q" else KV_HEADS, HEAD_SIZE) for name in "qkv"}
        options = {"seqused_k": self._integers([4, self._length - 5]), "causal": True, "return_softmax_lse": True}
        return harken.flash_attn_varlen_func, qkv | self._lengths() | options | SAME_BITS

    def varlen_qkvpacked(self):
        return harken.flash_attn_varlen_qkvpacked_func, {
            "qkv": self._leaf(self._length, 3, HEADS, HEAD_SIZE),
            "cu_seqlens": self._starts(),
            "max_seqlen": torch.tensor(self._length - 5),
            **SAME_BITS,
        }

    def varlen_kvpacked(self):
        q, kv = self._leaf(self._length, HEADS, HEAD_SIZE), self._leaf(self._length, 2, KV_HEADS, HEAD_SIZE)
        used = {"seqused_q": self._integers([2, self._length - 6])}
        return harken.flash_attn_varlen_kvpacked_func, {"q": q, "kv": kv} | self._lengths() | used | SAME_BITS

    def paged_into_out(self):
        return harken.flash_attn_varlen_func, {
            "q": self._random(self._length, HEADS, HEAD_SIZE),
            "out": self._random(self._length, HEADS, HEAD_SIZE),
            **self._pages("k", "v"),
            **self._lengths(),
            "cu_seqlens_k": None,
            "seqused_k": self._integers([9, self._length]),
            "block_table": self._table(),
            "v_block_table": self._table().flip(0),
            "share_prefixes": True,
            "causal": True,
        }

    def cache_read(self):
        return harken.flash_attn_with_kvcache, {
            "q": self._new_tokens()["q"],
            **self._caches(),
            "cache_seqlens": self._length,
            "cache_batch_idx": self._integers([1, 0]),
            "cache_leftpad": self._integers([3, 0]),
            "return_softmax_lse": True,
        }

    def cache_append(self):
        return harken.flash_attn_with_kvcache, {
            **self._new_tokens(),
            **self._caches(),
            "cache_seqlens": self._integers([self._length, 5]),
            "rotary_cos": self._random(self._length + 7, 8).cos(),
            "rotary_sin": self._random(self._length + 7, 8).sin(),
            "rotary_interleaved": False,
            "causal": True,
        }

    def paged_append_into_out(self):
        return harken.flash_attn_with_kvcache, {
            **self._new_tokens(),
            **self._pages("k_cache", "v_cache"),
            "out": self._random(2, 1, HEADS, HEAD_SIZE),
            "cache_seqlens": self._integers([self._length, -1]),
            "block_table": self._table(),
            "share_prefixes": True,
        }

    def scatter(self):
        return harken.reshape_and_cache_flash, {
            "key": self._random(self._length, KV_HEADS, HEAD_SIZE),
            "value": self._random(self._length, KV_HEADS, HEAD_SIZE),
            **self._pages("key_cache", "value_cache"),
            "slot_mapping": self._integers([3 * token for token in range(self._length)]),
        }

    def merge(self):
        outs = {name: self._leaf(self._length, HEADS, HEAD_SIZE) for name in ("out_a", "out_b")}
        lses = {name: self._leaf(HEADS, self._length, dtype=torch.float32) for name in ("lse_a", "lse_b")}
        return harken.merge_attn_states, outs | lses


NAMES = [name for name in vars(Calls) if not name.startswith("_")]


def make(name, length, device="cpu"):
    return getattr(Calls(length, device), name)()


def effects(function, keywords):
    """All that a call changes: its results, its tensors afterwards, and their gradients."""
    results = function(**keywords)
    if "out" in keywords:
        assert tree_leaves(results)[0].data_ptr() == keywords["out"].data_ptr()
    tensors = {name: x for name, x in keywords.items() if torch.is_tensor(x)}
    leaves = {name: x for name, x in tensors.items() if x.requires_grad and x.is_leaf}
    gradients = {}
    if leaves:
        loss = sum(x.float().sin().sum() for x in tree_leaves(results) if x is not None)
        gradients = dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))
    return tree_map_only(torch.Tensor, torch.clone, {"results": results, "tensors": tensors, "gradients": gradients})


def assert_same_bits(found, want):
    torch.testing.assert_close(found, want, rtol=0, atol=0)


def check_one_graph_serves_all_lengths(name, backend, device="cpu"):
    compiled = torch.compile(make(name, LENGTHS[0])[0], backend=backend, fullgraph=True, dynamic=True)
    for length in LENGTHS:
        with torch.compiler.set_stance("default" if length == LENGTHS[0] else "fail_on_recompile"):
            found = effects(compiled, make(name, length, device)[1])
        assert_same_bits(found, effects(*make(name, length, device)))


class OperatorLog(TorchDispatchMode):
    """Keeps a copy of the arguments of each of harken's operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
        if operator.namespace == "harken":
            self.calls.append((operator, tree_map_only(torch.Tensor, _copy, arguments)))
        return operator(*arguments, **keywords or {})


def _copy(tensor):
    # Memory from empty() may hold NaN, which opcheck would find unequal to itself.
    return tensor.detach().nan_to_num().requires_grad_(tensor.requires_grad)


def operator_calls(function, keywords):
    """The operators that a compiled call runs, backward pass included, each with its arguments."""
    log = OperatorLog()

    def logging_backend(graph, _inputs):
        return partial(logged, graph)

    def logged(run, *arguments):
        with log:
            return run(*arguments)

    results = torch.compile(function, backend=logging_backend, fullgraph=True)(**keywords)
    if differentiable := [x for x in tree_leaves(results) if x is not None and x.requires_grad]:
        logged(sum(x.sum() for x in differentiable).backward)
    return log.calls


def check_operators(function, keywords, expected):
    calls = operator_calls(function, keywords)
    assert [operator.name() for operator, _ in calls] == [f"harken::{name}" for name in expected]
    for operator, arguments in calls:
        if operator is torch.ops.harken.attention_backward.default:  # It has no derivative.
            arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


OPERATORS = {
    "dense": ["attention", "attention_backward"],
    "varlen_qkvpacked": ["attention", "attention_backward"],
    "padded": ["attention", "attention_backward"],
    "paged_into_out": ["attention_into"],
    "cache_read": ["kvcache_read"],
    "cache_append": ["kvcache_append"],
    "scatter": ["scatter"],
    "merge": ["merge"],
}


def check_dropout(attend, device="cpu", steps=2):
    """Zero scores and one-hot values make `out` the weights, exactly, so dv shows the backward pass's mask too."""
    zeros = torch.zeros(1, HEAD_SIZE, 1, HEAD_SIZE, dtype=torch.bfloat16, device=device)
    one_hot = torch.eye(HEAD_SIZE).to(zeros).view_as(zeros)
    masks = set()
    for _ in range(steps):
        torch.compiler.cudagraph_mark_step_begin()
        v = one_hot.clone().requires_grad_()
        out = attend(zeros, zeros, v, dropout_p=0.5)
        weights = out.detach().squeeze().cpu().clone()
        (dv,) = torch.autograd.grad(out, v, one_hot)
        assert weights.unique().tolist() == [0, 2 / HEAD_SIZE]
        assert 0.45 < weights.count_nonzero() / weights.numel() < 0.55
        assert_same_bits(dv.squeeze().cpu(), weights.T)
        masks.add(tuple(weights.flatten().tolist()))
    assert len(masks) == steps


def spy_on_passes(monkeypatch):
    """A list that gains a name whenever the library's forward or backward pass is called."""
    passes, run = [], _native.run

    def spy(framework_of, operation, call):
        passes.append({_native.FORWARD: "forward", _native.BACKWARD: "backward"}[operation])
        return run(framework_of, operation, call)

    monkeypatch.setattr(_native, "run", spy)
    return passes


def check_sliced_cache(slice_outside, slice_inside, device="cpu"):
    """Appends under Inductor to one layer of [layers, 2, B, capacity, H, D]. Returns the code that it generated."""

    def step(inputs, new, lengths):
        return harken.flash_attn_with_kvcache(new, *slice_inside(inputs), new, new, cache_seqlens=lengths)

    compiled, code = torch.compile(step, fullgraph=True, dynamic=True), []
    for length in LENGTHS[:2]:
        mine = torch.randn(5, 2, 3, length, HEADS, HEAD_SIZE, device=device, dtype=torch.bfloat16)
        eager, new, lengths = mine.clone(), torch.randn_like(mine[0, 0, :, :1]), torch.tensor([1, 20, 5], device=device)
        if code:
            found = compiled(slice_outside(mine), new, lengths)
        else:
            found, code = run_and_get_code(compiled, slice_outside(mine), new, lengths)
        assert_same_bits((found, mine), (step(slice_outside(eager), new, lengths), eager))
    return code[0]


# What is done to the whole cache outside the compiled function, and inside.
SLICINGS = {
    "inside": (lambda cache: cache, lambda cache: (cache[1, 0], cache[1, 1])),
    "layer_outside": (lambda cache: cache[1], lambda layer: (layer[0], layer[1])),
    "rows_of_a_layer": (lambda cache: cache[1].flatten(0, 1), lambda rows: (rows[:3], rows[3:])),
    "outside": (lambda cache: (cache[1, 0], cache[1, 1]), lambda pair: pair),
}
