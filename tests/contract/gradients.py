"""Gradients by autograd through plain attention, and the contract's bound on a provider's."""

import torch

from contract.calls import INF, NAN, function_for, packed, seeded, starts, to_device
from harken.check.accuracy import EPSILON


def plain_scores(q, k, slopes, options):
    """[Hq, Sq, Sk] for one sequence, in the type of q, with -inf where hidden."""
    offset = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    offset, slopes = offset.to(q.device), slopes.to(q.device)
    left, right = options.get("window_size", (-1, -1))
    right = 0 if options.get("causal") else right
    scores = torch.einsum("ihd,jhd->hij", q, k.repeat_interleave(q.shape[1] // k.shape[1], 1))
    scores = scores * options.get("softmax_scale", q.shape[-1] ** -0.5)
    if softcap := options.get("softcap"):
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores - (slopes[:, None, None] * offset.abs()).to(q.dtype)
    return scores.masked_fill(((offset < -left) & (left >= 0)) | ((offset > right) & (right >= 0)), -INF)


def sequences_of(batch, q, k):
    slopes = batch.options.get("alibi_slopes", torch.zeros(())).double().expand(len(batch.q_lens), q.shape[1])
    for index, slope in enumerate(slopes):
        scores = plain_scores(q[batch.q_rows(index)], k[batch.k_rows(index)], slope, batch.options)
        yield index, scores + batch.biases(index).to(scores) if batch.is_masked else scores


def plain_attention(batch, q, k, v, learnable_sink=None, kept=None):
    """out [rows, Hq, Dv] and lse [Hq, rows], the latter 0 for -inf. `kept` is dropout's mask, shaped like s_dmask."""
    outs, lses = [], []
    sinks = q.new_full((q.shape[1],), -INF) if learnable_sink is None else learnable_sink.to(q.dtype)
    for index, scores in sequences_of(batch, q, k):
        logits = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:2], 1)], -1)
        blind = (logits == -INF).all(-1, keepdim=True)
        logits = logits.masked_fill(blind, 0)
        weights = logits.softmax(-1).masked_fill(blind, 0)[..., :-1]
        if kept is not None:
            weights = weights * kept[index, :, : scores.shape[1], : scores.shape[2]] / (1 - batch.options["dropout_p"])
        values = v[batch.k_rows(index)].repeat_interleave(q.shape[1] // v.shape[1], 1)
        outs.append(torch.einsum("hij,jhd->ihd", weights, values))
        lses.append(logits.logsumexp(-1).masked_fill(blind[..., 0], 0))
    return torch.cat(outs), torch.cat(lses, -1)


def incoming(batch):
    """Gradients for out and lse."""
    dout = torch.randn(*batch.q.shape[:2], batch.v.shape[2], generator=seeded(5)).to(batch.q.dtype)
    return dout, torch.randn(batch.q.shape[1], len(batch.q), generator=seeded(6))


def _leaves(tensors, dtype=None):
    names = [name for name in ("q", "k", "v", "learnable_sink") if name in tensors]
    return {name: tensors[name].detach().to(dtype or tensors[name].dtype).requires_grad_() for name in names}


def plain_gradients(batch, dout, dlse=None, dtype=torch.float64, kept=None, device="cpu"):
    leaves = _leaves(vars(batch) | batch.options, dtype)
    out, lse = plain_attention(batch, **{name: leaf.to(device) for name, leaf in leaves.items()}, kept=kept)
    out, lse = out.cpu(), lse.cpu()
    loss = (out * dout.to(dtype)).sum() + (0 if dlse is None else (lse * dlse).sum())
    return dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))


def gradients(target, call, dout, dlse=None):
    """Of a call in any layout, as CPU tensors in that layout. Padding's incoming gradients are NaN."""
    call = to_device(target, call | {"out": None})
    leaves = _leaves(call)
    out, lse = function_for(call)(**call | leaves, return_softmax_lse=True)
    padding = out.shape[:-2].numel() - len(dout)
    results, incomings = [out], [torch.cat([dout, dout.new_full((padding, *dout.shape[1:]), NAN)]).view(out.shape)]
    if dlse is not None:
        results.append(lse)
        dlse = torch.cat([dlse.T, dlse.new_full((padding, len(dlse)), NAN)])
        incomings.append(dlse.view(out.shape[:-1]).mT)
    found = torch.autograd.grad(results, list(leaves.values()), [x.to(target.device) for x in incomings])
    return {name: gradient.cpu() for name, gradient in zip(leaves, found, strict=True)}


def without_padding(batch, call, found):
    """The gradients of the batch's own rows, once the others are seen to be zero."""
    sequence = torch.repeat_interleave(batch.k_lens)
    k_starts = call.get("cu_seqlens_k", starts(batch.k_lens))
    keys = k_starts[sequence] + torch.arange(len(sequence)) - starts(batch.k_lens)[sequence]
    own = dict(found)
    for name, rows in (("q", torch.arange(len(batch.q))), ("k", keys), ("v", keys)):
        gradient = found[name].flatten(0, -3)
        assert not gradient.index_fill(0, rows, 0).any(), f"d{name} is not zero outside the sequences"
        own[name] = gradient[rows]
    return own


def assert_close(target, batch, found, want):
    """The contract bounds a call's whole gradients. Here each sequence must meet it too, lest a long one hide it."""
    parts = {"the call": (slice(None), slice(None))}
    for index in range(len(batch.k_lens)):
        parts[f"sequence {index}"] = batch.q_rows(index), batch.k_rows(index)
    assert all(found[name].dtype == target.dtype for name in "qkv")
    for part, (queries, keys) in parts.items():
        floor = 0.1 * want["v"][keys].norm()
        for name in want if part == "the call" else "qkv":
            rows = queries if name == "q" else keys
            error = (found[name][rows] - want[name][rows]).norm()
            bound = 2 * EPSILON[target.dtype_name] * max(want[name][rows].norm(), floor)
            assert error <= bound, f"the gradient of {name} in {part} is off by {error:.3g}; the bound is {bound:.3g}"


def check_gradients(target, batch, call=None, through_lse=False):
    call, (dout, dlse) = call or packed(batch), incoming(batch)
    dlse = dlse if through_lse else None
    found = without_padding(batch, call, gradients(target, call, dout, dlse))
    assert_close(target, batch, found, plain_gradients(batch, dout, dlse))
    return found
