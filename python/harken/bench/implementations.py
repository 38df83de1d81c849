"""harken and its peers. Each turns a case's inputs into a call whose output has the rows of `q`."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import harken
from harken import InvalidArgument, Unsupported
from harken.bench import backward, cpu_sdpa, masks
from harken.bench.cases import NO_WINDOW, Case
from harken.bench.inputs import Inputs
from harken.bench.results import HARKEN, describe_error, is_harken
from harken.bench.timing import Call

Implementation = Callable[[Inputs], Call]  # Raises Unsupported for a case that it has no form for.


def _mask_arguments(case: Case) -> dict[str, Any]:
    return {"causal": case.causal} | ({} if case.window == NO_WINDOW else {"window_size": case.window})


def _head_major(inputs: Inputs) -> list[torch.Tensor]:
    """Dense q, k and v as [B, H, S, D] views."""
    if inputs.case.layout != "dense":
        raise Unsupported("it takes only dense tensors")
    return [tensor.transpose(1, 2) for tensor in (inputs.q, inputs.k, inputs.v)]


def _require_top_left_mask(inputs: Inputs) -> None:
    if inputs.case.window != NO_WINDOW or (inputs.case.causal and inputs.max_q != inputs.max_k):
        raise Unsupported("it has no window, and aligns its causal mask top left")


def _flash_interface(dense: Callable[..., Any], packed: Callable[..., Any] | None, inputs: Inputs) -> Call:
    arguments: tuple[Any, ...] = tuple(map(inputs.stored, "qkv"))
    function = dense if inputs.case.layout == "dense" else packed
    if function is None:
        raise Unsupported("it takes only dense tensors")
    if inputs.case.layout != "dense":
        arguments += (inputs.cu_seqlens_q, inputs.cu_seqlens_k, inputs.max_q, inputs.max_k)
    mask = _mask_arguments(inputs.case)

    def call() -> Any:
        result = function(*arguments, **mask)
        return result[0] if isinstance(result, tuple) else result

    return call


def _import_peer(name: str) -> ModuleType:
    if getattr(import_module(name.partition(".")[0]), "HARKEN_STAND_IN", False):
        raise Unsupported("the installed flash-attn is harken's stand-in, so harken would be timed against itself")
    return import_module(name)


def _flash_module(name: str) -> Implementation:
    module = _import_peer(name)
    return partial(_flash_interface, module.flash_attn_func, module.flash_attn_varlen_func)


def _harken(inputs: Inputs, **options: Any) -> Call:
    options |= inputs.modifiers | inputs.descales | inputs.masks
    if inputs.key_indices is not None:
        options["key_indices"] = inputs.key_indices
    if "q_descale" in options:
        options["out"] = inputs.q.new_empty(inputs.out_shape)
    if inputs.case.layout != "paged":
        dense, packed = partial(harken.flash_attn_func, **options), partial(harken.flash_attn_varlen_func, **options)
        return _flash_interface(dense, packed, inputs)
    arguments: tuple[Any, ...] = (
        *map(inputs.stored, ("q", "k_pages", "v_pages")),
        inputs.cu_seqlens_q,
        None,
        inputs.max_q,
        inputs.max_k,
    )
    options |= {"block_table": inputs.block_table, "seqused_k": inputs.seqused_k, **_mask_arguments(inputs.case)}
    if inputs.case.sharing is not None:
        options.setdefault("share_prefixes", True)
    return partial(harken.flash_attn_varlen_func, *arguments, **options)


def _harken_unshared(inputs: Inputs) -> Call:
    if inputs.case.sharing is None:
        raise Unsupported("it differs from harken only for cases with shared prefixes")
    return _harken(inputs, share_prefixes=False)


def _harken_rearranged(rearrange: Callable[[Inputs], None], inputs: Inputs) -> Call:
    if inputs.case.layout != "paged":
        raise Unsupported("it differs from harken only for paged cases")
    rearranged = copy(inputs)
    rearrange(rearranged)
    return _harken(rearranged)


def _harken_wide(inputs: Inputs) -> Call:
    if not inputs.descales:
        raise Unsupported("it differs from harken only for FP8 cases")
    wide = copy(inputs)
    wide.descales = {}
    return _harken(wide)


def _cudnn(inputs: Inputs) -> Call:
    q, k, v = _head_major(inputs)
    _require_top_left_mask(inputs)
    if (bias := inputs.masks.get("attn_mask")) is None and inputs.masks:
        raise Unsupported("it is called with no other mask than a tensor")

    def call() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, bias, is_causal=inputs.case.causal, enable_gqa=q.shape[1] != k.shape[1]
            )
        return out.transpose(1, 2)

    return call


def _sdpa(inputs: Inputs) -> Call:
    if inputs.case.value_dim != inputs.case.head_dim or (inputs.q.is_cuda and inputs.case.head_dim > 256):
        raise Unsupported("it needs one head size for q and v, and on a GPU at most 256")
    if not inputs.q.is_cuda:
        return cpu_sdpa.fastest(inputs)
    if inputs.masks:
        raise Unsupported("on a GPU its flash backend takes no mask")
    # The operator under SDPA's flash backend: unlike SDPA it packs, has windows and aligns its masks bottom right.
    case = inputs.case
    offsets = (None, None) if case.layout == "dense" else (inputs.cu_seqlens_q, inputs.cu_seqlens_k)
    forward = partial(
        torch.ops.aten._flash_attention_forward,
        *(inputs.q, inputs.k, inputs.v, *offsets, inputs.max_q, inputs.max_k),
        dropout_p=0.0,
        is_causal=case.causal,
        return_debug_mask=False,
        window_size_left=case.window[0],
        window_size_right=case.window[1],
    )
    return lambda: forward()[0]


def _flex_options(inputs: Inputs) -> dict[str, Any]:
    """For a case with a `mask`."""
    from torch.nn.attention.flex_attention import BlockMask, create_block_mask

    given = inputs.masks
    if "key_indices" in given:
        table, size = masks.block_table(inputs.case, given), given["index_block_size"][0]
        lists, counts = table.int().argsort(descending=True, stable=True).int()[None], table.sum(-1).int()[None]
        blocks = BlockMask.from_kv_blocks(
            torch.zeros_like(counts), lists, counts, lists, size, lambda _b, h, i, j: table[h, i // size, j // size]
        )
        return {"block_mask": blocks}
    if "key_ranges" in given:
        first, end = (side.contiguous() for side in given["key_ranges"][0].unbind(-1))
        extent: Any = None, None, inputs.max_q, inputs.max_k, inputs.q.device
        return {"block_mask": create_block_mask(lambda _b, _h, i, j: (first[i] <= j) & (j < end[i]), *extent)}
    bias = masks.biases(inputs.case, given, torch.arange(inputs.max_q, device=inputs.q.device))
    bias = bias.expand(inputs.case.heads_q, -1, -1)
    return {"score_mod": lambda score, _b, h, i, j: score + bias[h, i, j]}


def _flex_attention(inputs: Inputs) -> Call:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    q, k, v = _head_major(inputs)
    left, right = inputs.case.bounds
    shift = inputs.max_k - inputs.max_q

    def visible(_batch: torch.Tensor, _head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (key >= query + shift - left) & (key <= query + shift + right)

    masked = inputs.case.causal or inputs.case.window != NO_WINDOW
    mask = create_block_mask(visible, None, None, inputs.max_q, inputs.max_k, q.device) if masked else None
    options = _flex_options(inputs) if inputs.masks else {"block_mask": mask}
    torch.compiler.reset()  # Each case is compiled anew, and PyTorch limits recompilations.
    compiled: Callable[..., Any] = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    return lambda: compiled(q, k, v, **options, enable_gqa=q.shape[1] != k.shape[1]).transpose(1, 2)


def _triton_tutorial(variant: str) -> Implementation:
    attention = import_module("tritonbench.kernels.triton_fused_attention").attention_opt

    def prepare(inputs: Inputs) -> Call:
        q, k, v = (tensor.contiguous() for tensor in _head_major(inputs))
        if q.shape != k.shape or inputs.case.window != NO_WINDOW:
            raise Unsupported("it needs q and k of one shape, and has no window")
        return lambda: attention(q, k, v, inputs.case.causal, q.shape[-1] ** -0.5, variant).transpose(1, 2)

    return prepare


# Each entry imports what its implementation needs.
LOADERS: dict[str, Callable[[], Implementation]] = {
    HARKEN: lambda: _harken,
    "harken_token": lambda: partial(_harken, invariance="token"),
    "harken_deterministic": lambda: partial(_harken, deterministic=True),
    "harken_page_1": lambda: partial(_harken_rearranged, Inputs.use_one_token_pages),
    "harken_head_major": lambda: partial(_harken_rearranged, Inputs.use_head_major_pages),
    "harken_large_hints": lambda: partial(_harken_rearranged, Inputs.use_large_hints),
    "harken_wide": lambda: _harken_wide,
    "harken_unshared": lambda: _harken_unshared,
    "cudnn": lambda: _cudnn,
    "sdpa": lambda: _sdpa,
    "sdpa_unpaged": lambda: cpu_sdpa.fastest_unpaged,
    "flex_attention": lambda: _flex_attention,
    "flash_attn": partial(_flash_module, "flash_attn"),
    "flash_attn_3": partial(_flash_module, "flash_attn_interface"),
    "aiter": partial(_flash_module, "aiter"),
    "triton_tutorial_flash_v2": partial(_triton_tutorial, "base_opt"),
    "triton_tutorial_flash_v2_tma": partial(_triton_tutorial, "tma"),
}
VARIANTS = [name for name in LOADERS if is_harken(name) and name != HARKEN]
ONLY_IF_NAMED = (*VARIANTS, "sdpa_unpaged")
TAKE_MASKS = ("cudnn", "sdpa", "flex_attention")
ON_THE_CPU = (HARKEN, "sdpa", *ONLY_IF_NAMED)


def prepared(implementation: Implementation, inputs: Inputs) -> Call:
    """The call to time. On the CPU, SDPA has backward passes of its own, which spare it the changes of layout."""
    if inputs.case.backward and (implementation is not _sdpa or inputs.q.is_cuda):
        return backward.of(implementation, inputs)
    return implementation(inputs)


def _load_custom(spec: str) -> Implementation:
    module, _, name = spec.partition(":")
    if not module or not name:
        raise InvalidArgument(f"--peer is {spec!r}; expected module:function")
    try:
        function = getattr(_import_peer(module), name)
    except Exception as error:  # Importing runs the user's code.
        raise InvalidArgument(f"--peer {spec} cannot be loaded: {describe_error(error)}") from error
    if not callable(function):
        raise InvalidArgument(f"--peer {spec} is not a function")
    return partial(_flash_interface, function, None)


def load(
    only: Sequence[str], custom: Sequence[str], device: torch.device
) -> tuple[dict[str, Implementation], dict[str, str]]:
    """The implementations that are present, and why each of the others is absent."""
    for name in only:
        if name not in LOADERS and name not in custom:
            raise InvalidArgument(f"--only names {name!r}; expected some of {', '.join([*LOADERS, *custom])}")
    present, absent = {}, {}
    for name, loader in LOADERS.items():
        if name not in only and (only or name in ONLY_IF_NAMED):
            continue
        if device.type == "cpu" and name not in ON_THE_CPU:
            absent[name] = "timed only on GPUs"
            continue
        try:
            present[name] = loader()
        except Exception as error:  # A broken installation can raise anything.
            absent[name] = describe_error(error)
    return present | {spec: _load_custom(spec) for spec in custom}, absent
