"""The contract's result in float64 PyTorch, sharing no code with any provider, and the comparison with it."""

import numpy as np
import torch
from torch.nn.functional import pad

from contract.calls import INF, packed, run, starts
from harken.check import accuracy


def _attend(options, q, k, v, slopes, sinks, biases=None):
    """Sequences of one size: q [B, Hkv, G, Sq, D], k and v [B, Hkv, 1, Sk, D], slopes and sinks [B, Hkv, G, 1, 1].

    `biases` [B, Hkv, G, Sq, Sk] are what lists, ranges and a mask add to the scores.
    """
    q_len, k_len = q.shape[-2], k.shape[-2]
    offset = torch.arange(k_len, device=q.device) - torch.arange(k_len - q_len, k_len, device=q.device)[:, None]
    left, right = options.get("window_size", (-1, -1))
    right = 0 if options.get("causal") else right
    hidden = ((offset < -left) & (left >= 0)) | ((offset > right) & (right >= 0))

    scores = q @ k.mT * options.get("softmax_scale", q.shape[-1] ** -0.5)
    if softcap := options.get("softcap"):
        scores = softcap * torch.tanh(scores / softcap)
    biased = (scores - slopes * offset.abs()).masked_fill(hidden, -INF)
    if biases is not None:
        biased, hidden = biased + biases, hidden | (biases == -INF)
    logits = torch.cat([biased, sinks.expand(*scores.shape[:-1], 1)], dim=-1)
    weights = logits.softmax(-1)[..., :-1].nan_to_num(0.0)  # A row with no key and no sink is 0 / 0.
    spread = (weights.square() @ v.square().sum(-1, keepdim=True)).sqrt()[..., 0]
    top = pad(biased, (0, 1), value=-INF).amax(-1, keepdim=True).nan_to_num(neginf=0.0)
    largest = torch.cat([scores.masked_fill(hidden, 0), top], dim=-1).abs().amax(-1)
    return weights @ v, logits.logsumexp(-1), spread, largest


def _stood_for(batch, name):
    x, lengths = (vars(batch) | batch.beside_q)[name].double(), batch.q_lens if name[0] == "q" else batch.k_lens
    if (descale := batch.options.get(f"{name[0]}_descale")) is None:
        return x
    descale = torch.as_tensor(descale).expand(len(lengths), batch.k.shape[1]).repeat_interleave(lengths, 0)
    return x * descale.repeat_interleave(x.shape[1] // descale.shape[1], 1)[..., None]


def expected(batch, device="cpu"):
    """Leaves out the floor for float16's subnormal weights, which these tests' inputs do not need."""
    q, k, v = (_stood_for(batch, name).to(device) for name in "qkv")
    if "qv" in batch.beside_q:
        q, k = torch.cat([q, _stood_for(batch, "qv").to(device)], -1), torch.cat([k, v], -1)
    heads, kv_heads = q.shape[1], k.shape[1]
    slopes, sinks = (
        torch.as_tensor(batch.options.get(name, default)).to(device).double().expand(len(batch.q_lens), heads)
        for name, default in (("alibi_slopes", 0.0), ("learnable_sink", -INF))
    )
    terms = [q.new_zeros(*q.shape[:2], v.shape[2]), *(q.new_zeros(q.shape[:2]) for _ in range(3))]
    for q_len, k_len in set(zip(batch.q_lens.tolist(), batch.k_lens.tolist(), strict=True)):
        alike = ((batch.q_lens == q_len) & (batch.k_lens == k_len)).nonzero()[:, 0]
        q_rows = (starts(batch.q_lens)[alike, None] + torch.arange(q_len)).to(device)
        k_rows = (starts(batch.k_lens)[alike, None] + torch.arange(k_len)).to(device)
        by_head = [x.movedim(1, 2) for x in (q[q_rows], k[k_rows], v[k_rows])]
        by_head += [x[alike.to(device)][..., None, None] for x in (slopes, sinks)]
        if batch.is_masked:
            by_head.append(torch.stack([batch.biases(index) for index in alike.tolist()]).to(q))
        parts = _attend(batch.options, *(x.unflatten(1, (kv_heads, x.shape[1] // kv_heads)) for x in by_head))
        for term, part in zip(terms, parts, strict=True):
            term[q_rows] = part.flatten(1, 2).movedim(1, 2)
    return accuracy.Expected(*(term.cpu().numpy() for term in terms))


def assert_right(target, batch, result, exact_scores=False):
    """Rows past the batch's must be padding. Scores that round nowhere get no allowance for being large."""
    want = expected(batch, "cpu" if target.formula_on_cpu else target.device)
    if exact_scores:
        want.largest_score[:] = 0
    rows = len(batch.q)
    assert (result.out.dtype, result.lse.dtype) == (target.dtype, torch.float32)
    dtype, score_error = target.dtype_name, 0.0
    if accuracy.has_fp8_products(target.provider, batch.q.element_size() == 1, batch.options.get("invariance")):
        q, k = (_stood_for(batch, name).numpy() for name in "qk")
        dtype = accuracy.FP8_PRODUCTS
        score_error = 0.0 if exact_scores else accuracy.fp8_score_error(q, k, batch.options.get("softmax_scale"))
    _assert_within("out", batch, accuracy.out_shares(result.out[:rows].double().numpy(), want, dtype))
    _assert_within("lse", batch, accuracy.lse_shares(result.lse[:rows].numpy(), want.lse, score_error))
    assert not result.out[:rows][torch.from_numpy(want.lse == -INF)].any(), "a row that sees no key is not zero"
    assert not result.out[rows:].any(), "padding is not zero"
    assert (result.lse[rows:] == -INF).all(), "the lse of padding is not -inf"


def _assert_within(name, batch, shares):
    misses = np.argwhere(shares > 1)
    if len(misses):
        row, head = misses[0]
        sequence = int((starts(batch.q_lens) <= row).sum()) - 1
        raise AssertionError(
            f"{name} misses its bound in {len(misses)} of {shares.size} rows, at worst {shares.max():.3g} times; first"
            f" at head {head}, query {row - batch.q_rows(sequence).start} of sequence {sequence}"
            f" ({batch.q_lens[sequence]} queries, {batch.k_lens[sequence]} keys)"
        )


def check(target, batch, call=None, exact_scores=False):
    """Runs a call, the packed one by default, and holds it to the contract."""
    result = run(target, call or packed(batch))
    assert_right(target, batch, result, exact_scores)
    return result
