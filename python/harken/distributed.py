"""Attention over sequences that are spread across the ranks of a process group. See docs/training.md."""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from harken import _arguments, _native
from harken._errors import InvalidArgument, Unsupported
from harken._fields import Call
from harken._frameworks import framework_of
from harken._operations import merge_attn_states
from harken.torch import _passes, _schemas
from harken.torch._autograd import ATTENTION, first_order
from harken.torch._framework import IN_OPERATOR
from harken.torch._watching import is_traced, is_transforming

__all__ = ["context_parallel_attention"]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def context_parallel_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens: torch.Tensor | None = None,
    *,
    group: dist.ProcessGroup | None = None,
    softmax_scale: float | None = None,
    causal: bool = True,
    softcap: float = 0.0,
    deterministic: bool = False,
    provider: str | None = None,
) -> torch.Tensor:
    """This rank's rows of self-attention over the tokens of all ranks, with gradients.

    Rank r of W holds tokens r, r + W, r + 2W and so on: `x[:, r::W]` of a dense batch, or `x[r::W]` of a packed one.
    All ranks call together, with equal shapes and options. Other arguments are those of `flash_attn_func`.

    Args:
        q: [B, S / W, Hq, D], or with `cu_seqlens` [total / W, Hq, D].
        k: As q, with Hkv heads.
        v: As k, with Dv columns.
        cu_seqlens: [B + 1]: where the sequences start in the whole batch. Their lengths need not be multiples of W.
        group: The ranks that share the sequences; by default all.
    """
    for name, tensor in (("q", q), ("k", k), ("v", v), ("cu_seqlens", q if cu_seqlens is None else cu_seqlens)):
        if not isinstance(tensor, torch.Tensor):
            raise InvalidArgument(f"{name} is of type {type(tensor).__name__}; expected a PyTorch tensor")
        IN_OPERATOR.refuse_tangent(name, tensor)
    if is_transforming():
        raise Unsupported("context_parallel_attention cannot run under a transform of torch.func")
    if not dist.is_initialized() or dist.get_rank(group) < 0:
        raise InvalidArgument("group does not hold this process; call torch.distributed.init_process_group first")
    options = {"softmax_scale": softmax_scale, "softcap": softcap, "causal": causal}
    options = _arguments.checked(options | {"provider": provider, "deterministic": deterministic})
    ring = _Ring(group, dist.get_rank(group), dist.get_world_size(group))
    inputs = IN_OPERATOR.autocast({"q": q, "k": k, "v": v})
    q, k, v = inputs.values()
    needs_gradient = IN_OPERATOR.records(inputs, ATTENTION.inputs)

    # Reading values means waiting for a GPU.
    if q.is_cpu or os.environ.get("HARKEN_CHECK") == "1":
        settings = options | {"requires_grad": needs_gradient}
        _check_ranks_agree(ring, q, k, v, cu_seqlens, settings)
        if cu_seqlens is not None and cu_seqlens.ndim == 1 and q.ndim > 0:
            _check_starts(cu_seqlens, ring.size * len(q))
    options["return_softmax_lse"] = True
    whole = options | inputs | {"cu_seqlens_q": cu_seqlens, "cu_seqlens_k": cu_seqlens}
    with torch.no_grad():
        _native.choose(framework_of, _native.FORWARD, whole | {"will_train": needs_gradient})
        # Remainders are kept without gradients too, so that those change no bit of the result.
        options["will_train"] = needs_gradient or (ring.size > 1 and _can_train(whole))
    if q.shape[:-2] != k.shape[:-2]:
        raise InvalidArgument(f"k has shape {list(k.shape)} but q has shape {list(q.shape)}; expected the same tokens")

    if cu_seqlens is None:
        cu_seqlens = torch.arange(len(q) + 1, device=q.device) * (q.shape[1] * ring.size)
    rows = (x.flatten(0, -3) for x in (q, k, v))
    out: torch.Tensor = _RingAttention.apply(ring, options, cu_seqlens, *rows)
    return out.view(*q.shape[:-1], v.shape[-1])


@dataclass(frozen=True)
class _Transfer:
    received: list[torch.Tensor]
    sent: Sequence[torch.Tensor] = ()  # Held until they have left.
    requests: Sequence[dist.Work] = ()

    def wait(self) -> list[torch.Tensor]:
        for request in self.requests:
            request.wait()
        return self.received


@dataclass(frozen=True)
class _Ring:
    group: dist.ProcessGroup | None
    rank: int
    size: int

    def pass_on(self, tensors: Sequence[torch.Tensor]) -> _Transfer:
        """Starts to send tensors to the next rank, and to receive their likes from the one before."""
        if self.size == 1:
            return _Transfer(list(tensors))
        sent = [tensor.contiguous() for tensor in tensors]
        received = [torch.empty_like(tensor) for tensor in sent]
        operations = [
            dist.P2POp(operation, tensor, group=self.group, group_peer=(self.rank + step) % self.size)
            for operation, step, buffers in ((dist.isend, 1, sent), (dist.irecv, -1, received))
            for tensor in buffers
        ]
        return _Transfer(received, sent, dist.batch_isend_irecv(operations))

    def steps(self, causal: bool, cu_seqlens: torch.Tensor, q: torch.Tensor, *keys: torch.Tensor) -> Iterator[Call]:
        """The tensors of a packed call on each rank's keys in turn. The next keys travel while the caller works."""
        q_starts = self._starts(cu_seqlens, self.rank)
        for step in range(self.size):
            owner = (self.rank - step) % self.size
            transfer = self.pass_on(keys) if step + 1 < self.size else _Transfer([])
            k_starts = self._starts(cu_seqlens, owner)
            # Row i sees a later rank's rows up to i - 1, and the others' up to i. Masks align at the last key in use.
            used = (q_starts[1:] - int(owner > self.rank) - k_starts[:-1]).clamp(min=0) if causal else None
            lengths = {"cu_seqlens_q": q_starts, "cu_seqlens_k": k_starts, "seqused_k": used}
            yield {"q": q, "k": keys[0], "v": keys[1], **lengths}
            keys = tuple(transfer.wait())

    def _starts(self, cu_seqlens: torch.Tensor, rank: int) -> torch.Tensor:
        """How many of a rank's tokens lie before each of these."""
        return (cu_seqlens.long() + (self.size - 1 - rank)) // self.size


def _can_train(call: Call) -> bool:
    try:
        _native.choose(framework_of, _native.FORWARD, call | {"will_train": True})
    except Unsupported:
        return False
    return True


def _merge(a: Call, b: Call, provider: str | None) -> Call:
    """Rounding errors must not grow with the number of ranks, so results without remainders are merged in float32."""
    if "out_remainder" not in a:
        out, lse = merge_attn_states(a["out"].float(), a["lse"], b["out"].float(), b["lse"], provider=provider)
        return {"out": out, "lse": lse}
    call: Call = {"provider": provider}
    for side, part in (("a", a), ("b", b)):
        call |= {f"out_{side}": part["out"], f"lse_{side}": part["lse"], f"out_{side}_remainder": part["out_remainder"]}
    if is_traced(a["out"], call):
        return _schemas.merge_with_remainders(call)
    return _native.run(framework_of, _native.MERGE, call)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: _Ring, options: Call, *inputs: Any) -> torch.Tensor:
        parts = (_passes.forward(options | step) for step in ring.steps(options["causal"], *inputs))
        results = functools.reduce(lambda a, b: _merge(a, b, options["provider"]), parts)
        out: torch.Tensor = results["out"].to(inputs[1].dtype)
        ctx.ring, ctx.options = ring, options
        ctx.save_for_backward(out, results["lse"], results.get("out_remainder"), *inputs)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, dout: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        out, lse, remainder, *inputs = saved
        call = ctx.options | {"out": out, "lse": lse, "out_remainder": remainder, "dout": dout}
        dq, sums = torch.zeros_like(inputs[1], dtype=torch.float32), None
        # The sums of dk and dv follow their keys one step behind, and the last step brings them home.
        for step in ctx.ring.steps(call["causal"], *inputs):
            part = _passes.backward(call | step)
            dq += part["q"]
            dk, dv = part["k"], part["v"]
            dk, dv = (dk.float(), dv.float()) if sums is None else map(torch.Tensor.add_, sums.wait(), (dk, dv))
            sums = ctx.ring.pass_on((dk, dv))
        assert sums is not None
        return None, None, None, dq, *sums.wait()


def _check_ranks_agree(
    ring: _Ring,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
    settings: Mapping[str, object],
) -> None:
    """Ranks that disagreed would wait for each other, or mix unrelated rows."""
    mine: dict[str, object] = {name: f"{x.dtype} {list(x.shape)}" for name, x in (("q", q), ("k", k), ("v", v))}
    mine["cu_seqlens"] = None if cu_seqlens is None else cu_seqlens.tolist()
    mine |= settings
    ranks: list[Any] = [None] * ring.size
    dist.all_gather_object(ranks, {name: str(value) for name, value in mine.items()}, ring.group)
    for rank, theirs in enumerate(ranks):
        for name, first in ranks[0].items():
            if theirs[name] != first:
                raise InvalidArgument(
                    f"{name} is {theirs[name]:.200} on rank {rank} but {first:.200} on rank 0; expected all ranks to"
                    f" agree, with the tokens padded to a multiple of {ring.size}"
                )


def _check_starts(cu_seqlens: torch.Tensor, tokens: int) -> None:
    """On all ranks at once: a bad entry may look sound in one rank's share."""
    previous = 0
    for index, start in enumerate(cu_seqlens.tolist()):
        if not previous <= start <= tokens:
            raise InvalidArgument(
                f"cu_seqlens[{index}] is {start}; expected {previous} to {tokens}, the tokens of all ranks"
            )
        previous = start
