"""A case's tensors, made on the device, and the check that an output must pass before it is timed."""

import random
from itertools import accumulate
from typing import Any

import torch

from harken.bench import masks
from harken.bench.cases import Case, Sharing
from harken.check.accuracy import FP8_PRODUCTS, Expected, worst_out_share

SAMPLED_ROWS = 30  # Of each sampled sequence, beside its first and last.
MODEL_CONTEXT = 131_072
# Powers of two, so that any wider type holds what FP8 stands for.
DESCALES = {"q": 2.0**-4, "k": 2.0**-5, "v": 2.0**-6}
SOFTCAP = 5.0  # Low enough that a call which ignored it would fail the check.


class WrongOutputError(Exception):
    pass


class Inputs:
    """Seeded normal tensors. `q`, `k` and `v` are dense for a dense case, and otherwise packed.

    In an FP8 case they are wide all the same, but have only values that `stored` keeps exactly.
    """

    def __init__(self, case: Case, device: torch.device) -> None:
        generator = torch.Generator(device).manual_seed(0)
        dtype = getattr(torch, case.dtype)

        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(*shape, generator=generator, dtype=dtype, device=device)

        def keys_and_values(*rows: int) -> tuple[torch.Tensor, ...]:
            return tuple(normal(*rows, case.heads_kv, columns) for columns in (case.head_dim, case.value_dim))

        def integers(values: list[int]) -> torch.Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        self.case = case
        self.max_q, self.max_k = max(case.q_lens), max(case.k_lens)
        self.cu_seqlens_q = integers([0, *accumulate(case.q_lens)])
        self.cu_seqlens_k = integers([0, *accumulate(case.k_lens)])
        self.seqused_k = integers(list(case.k_lens))
        self.q = normal(sum(case.q_lens), case.heads_q, case.head_dim).mul_(case.sharpness)
        heads = torch.arange(1, case.heads_q + 1, device=device) / case.heads_q
        modifiers: dict[str, dict[str, Any]] = {
            "softcap": {"softcap": SOFTCAP},
            "alibi": {"alibi_slopes": 2 ** (-8 * heads)},
            "sinks": {"learnable_sink": 8 * heads},
        }
        self.modifiers = modifiers.get(case.modifier, {})
        if case.layout == "paged":
            positions = torch.arange(self.max_k, device=device)
            used = positions < self.seqused_k[:, None]
            own_pages = used[:, :: case.page_size].clone()
            sharing, requests = case.sharing or Sharing(1, 0), torch.arange(len(used), device=device)
            leaders, prefix = requests - requests % sharing.requests, slice(sharing.keys // case.page_size)
            own_pages[leaders != requests, prefix] = False
            pages = int(own_pages.sum())
            self.block_table = torch.zeros(own_pages.shape, dtype=torch.int32, device=device)
            self.block_table[own_pages] = torch.randperm(pages, generator=generator, device=device).int()
            self.block_table[:, prefix] = self.block_table[leaders, prefix]
            self.k_pages, self.v_pages = keys_and_values(pages, case.page_size)
            slots = self.block_table[:, positions // case.page_size] * case.page_size + positions % case.page_size
            self._slots = slots[used]
            self.k, self.v = (pool.flatten(0, 1)[self._slots] for pool in (self.k_pages, self.v_pages))
        else:
            self.k, self.v = keys_and_values(sum(case.k_lens))
        if case.layout == "dense":
            batch = len(case.q_lens)
            self.q, self.k, self.v = (t.view(batch, -1, *t.shape[1:]) for t in (self.q, self.k, self.v))
        self.descales = {f"{x}_descale": DESCALES[x] for x in "qkv" if (case.q_dtype if x == "q" else case.kv_dtype)}
        for name in ("q", "k", "v", "k_pages", "v_pages"):
            if f"{name[0]}_descale" in self.descales and hasattr(self, name):
                setattr(self, name, self.stored(name).to(dtype) * DESCALES[name[0]])
        self._share_latent_rows()
        self.out_shape = (*self.q.shape[:-1], case.value_dim)
        self.key_indices = None
        if case.topk:
            shapes = [(q_len, k_len - q_len + 1) for q_len, k_len in zip(case.q_lens, case.k_lens, strict=True)]
            picked = [torch.rand(shape, generator=generator, device=device).topk(case.topk).indices for shape in shapes]
            self.key_indices = torch.cat(picked).int().view(*self.q.shape[:-2], 1, case.topk)
        self.masks = masks.arguments(case, generator)
        if case.backward:
            self.dout = normal(*self.out_shape)

    def _share_latent_rows(self) -> None:
        for keys, values in (("k", "v"), ("k_pages", "v_pages")):
            if self.case.mla and hasattr(self, keys):
                setattr(self, values, getattr(self, keys)[..., : self.case.value_dim])

    def stored(self, name: str) -> torch.Tensor:
        """One of the tensors, in FP8 if the case says so."""
        tensor: torch.Tensor = getattr(self, name)
        descale = self.descales.get(f"{name[0]}_descale")
        return tensor if descale is None else (tensor / descale).clamp_(-448, 448).to(torch.float8_e4m3fn)

    def use_one_token_pages(self) -> None:
        """Every token moves to a place of its own, where the requests that shared it still do."""
        device, (slots, tokens) = self.q.device, torch.unique(self._slots, return_inverse=True)
        places = torch.randperm(len(slots), generator=torch.Generator(device).manual_seed(0), device=device)
        self.block_table = torch.zeros(len(self.seqused_k), self.max_k, dtype=torch.int32, device=device)
        self.block_table[torch.arange(self.max_k, device=device) < self.seqused_k[:, None]] = places[tokens].int()
        pools = self.k_pages, self.v_pages
        self.k_pages, self.v_pages = (pool.flatten(0, 1)[slots[places.argsort()], None] for pool in pools)
        self._share_latent_rows()

    def use_head_major_pages(self) -> None:
        pools = self.k_pages, self.v_pages
        self.k_pages, self.v_pages = (pool.transpose(1, 2).contiguous().transpose(1, 2) for pool in pools)
        self._share_latent_rows()

    def use_large_hints(self) -> None:
        """As under a graph that must serve any request: maxima and table width are those of the model's context."""
        self.max_q = self.max_k = max(MODEL_CONTEXT, self.max_k)
        missing = -(-self.max_k // self.case.page_size) - self.block_table.shape[1]
        self.block_table = torch.nn.functional.pad(self.block_table, (0, missing))


class Sample:
    """The float64 answer for some rows, in every head: all of it would take far longer than the timing."""

    def __init__(self, inputs: Inputs) -> None:
        case, rng = inputs.case, random.Random(0)
        k, v = (tensor.flatten(0, -3) for tensor in (inputs.k, inputs.v))
        q_starts, k_starts = ([0, *accumulate(lens)] for lens in (case.q_lens, case.k_lens))
        batch = range(len(case.q_lens))
        longest = case.q_lens.index(inputs.max_q), case.k_lens.index(inputs.max_k)
        rows, terms = [], []
        for sequence in sorted({batch[0], batch[-1], *longest, *rng.choices(batch, k=4)}):
            q_len, k_len = case.q_lens[sequence], case.k_lens[sequence]
            queries = torch.tensor(sorted({0, q_len - 1, *rng.choices(range(q_len), k=SAMPLED_ROWS)}), device=k.device)
            keys = slice(k_starts[sequence], k_starts[sequence + 1])
            rows.append(q_starts[sequence] + queries)
            terms.append(_attend(rows[-1], k[keys], v[keys], queries + k_len - q_len, inputs))
        self._like = inputs.q[..., :1].expand(inputs.out_shape)
        self._dtype = FP8_PRODUCTS if case.q_dtype else case.dtype
        self._rows = torch.cat(rows)
        self._expected = Expected(*(torch.cat(term).cpu().numpy() for term in zip(*terms, strict=True)))

    def check(self, out: torch.Tensor) -> None:
        if not isinstance(out, torch.Tensor):
            raise WrongOutputError(f"it returned {type(out).__name__}, not a tensor")
        if _describe(out) != _describe(self._like):
            raise WrongOutputError(f"the output is {_describe(out)}; expected {_describe(self._like)}")
        if not out.isfinite().all():
            raise WrongOutputError("the output has values that are not finite, or that were never written")
        share = worst_out_share(out.flatten(0, -3)[self._rows].double().cpu().numpy(), self._expected, self._dtype)
        if share > 1:
            raise WrongOutputError(f"the error is {share:.3g} times the bound")


def _describe(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"


def _attend(
    rows: torch.Tensor, k: torch.Tensor, v: torch.Tensor, positions: torch.Tensor, inputs: Inputs
) -> list[torch.Tensor]:
    """The fields of `Expected`, for some rows of q, which are at the given positions among one sequence's keys."""
    q = inputs.q.flatten(0, -3)[rows]
    grouped = q.double().reshape(len(q), k.shape[1], -1, q.shape[-1])
    scores = torch.einsum("ihgd,jhd->ihgj", grouped, k.double()) * q.shape[-1] ** -0.5
    offsets = (torch.arange(len(k), device=k.device) - positions[:, None])[:, None, None]
    bounds, modifiers, per_head = inputs.case.bounds, inputs.modifiers, (k.shape[1], -1, 1)
    hidden = (offsets < -bounds[0]) | (offsets > bounds[1])
    if inputs.key_indices is not None:
        hidden |= torch.ones_like(hidden).scatter_(-1, inputs.key_indices.flatten(0, -3)[rows, None].long(), False)
    if softcap := modifiers.get("softcap"):
        scores = softcap * torch.tanh(scores / softcap)
    masked = scores.masked_fill(hidden, -torch.inf)
    if inputs.masks:
        biases = masks.biases(inputs.case, inputs.masks, rows % inputs.max_q).expand(q.shape[1], -1, -1)
        masked += biases.transpose(0, 1).reshape(masked.shape)
    if "alibi_slopes" in modifiers:
        masked -= modifiers["alibi_slopes"].view(per_head) * offsets.abs()
    lse = masked.logsumexp(-1, keepdim=True)
    if "learnable_sink" in modifiers:
        lse = lse.logaddexp(modifiers["learnable_sink"].view(per_head))
    weights = (masked - lse).exp().nan_to_num()  # A row that sees no key is zero.
    terms = (
        torch.einsum("ihgj,jhd->ihgd", weights, v.double()),
        lse[..., 0],
        torch.einsum("ihgj,jh->ihg", weights.square(), v.double().square().sum(-1)).sqrt(),
        scores.abs().masked_fill(hidden, 0.0).amax(-1),
    )
    return [term.flatten(1, 2) for term in terms]
