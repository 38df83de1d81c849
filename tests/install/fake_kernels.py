"""FlashAttention-2 on the CPU, with the real kernel's habits. It raises where that one would leave its tensors."""

import torch

INF = float("inf")
UNWRITTEN = 77.0
TILE = 128
PAGED_TILE = 64


def rounded(length):
    return -(-length // TILE) * TILE


def _keys(pool, pages, start, length):
    assert start >= 0
    assert length >= 0
    if pages is None:
        return pool[torch.arange(start, start + length)]
    assert (pages >= 0).all()
    place = torch.arange(length)
    return pool[pages[place // pool.shape[1]], place % pool.shape[1]]


def varlen(q, k, v, starts_q, starts_k, used_k, most_q, most_k, scale, left, right, *extras):
    table, slopes, softcap, dropout_p, shows_mask = extras or (None, None, 0, 0, False)
    assert starts_q.dtype == starts_k.dtype == used_k.dtype == torch.int32
    assert len(starts_q) == len(starts_k) == len(used_k) + 1
    left, right = (bound if 0 <= bound < most_k else -1 for bound in (left, right))
    if max(left, right) >= 0:
        left, right = (most_k if bound < 0 else bound for bound in (left, right))
    total, heads, _ = q.shape
    out, lse = torch.full(q.shape, UNWRITTEN, dtype=q.dtype), torch.full((heads, total), UNWRITTEN)
    signs = torch.full((len(used_k), heads, rounded(most_q), rounded(most_k)) if shows_mask else (0,), -UNWRITTEN)
    for index, (q_len, k_len) in enumerate(zip(starts_q.diff().tolist(), used_k.tolist(), strict=True)):
        if q_len <= 0:
            continue
        assert starts_q[index] >= 0
        if table is not None:
            assert k_len <= most_k, "a paged sequence is cut short"
            first_tile_sees = k_len if right < 0 else min(k_len, PAGED_TILE + k_len - q_len + right)
            assert first_tile_sees > 0, "lse is written in the wrong place"
        query = torch.arange(min(q_len, rounded(most_q)))
        rows, ahead = query + starts_q[index], torch.arange(k_len) - (query[:, None] + k_len - q_len)
        pages = None if table is None else table[index]
        keys, values = (
            _keys(x, pages, starts_k[index], k_len).double().repeat_interleave(heads // x.shape[-2], 1) for x in (k, v)
        )
        scores = torch.einsum("qhd,khd->hqk", q[rows].double(), keys) * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        if slopes is not None:
            scores -= slopes[index, :, None, None] * ahead.abs()
        if left >= 0:
            scores.masked_fill_((ahead < -left) | (ahead > right), -INF)
        sums = scores.logsumexp(-1)
        kept = torch.rand(scores.shape) >= dropout_p
        weights = (scores - sums.nan_to_num(neginf=0, nan=torch.nan)[..., None]).exp() * kept / (1 - dropout_p)
        out[rows] = torch.einsum("hqk,khd->qhd", weights, values).to(q.dtype)
        lse[:, rows] = sums.nan_to_num(nan=INF, neginf=INF).float()
        if shows_mask:
            signs[index, :, : len(query), torch.arange(k_len)] = kept.float() - 0.5
    return out, lse, signs.to(q.dtype)


def flash_attention_forward(q, k, v, starts_q, starts_k, most_q, most_k, _p, causal, _shows_mask, *, scale, **more):
    """PyTorch's operator on NVIDIA's GPUs."""
    left, right = more.get("window_size_left", -1), 0 if causal else more.get("window_size_right", -1)
    if starts_q is not None:
        out, lse, unused = varlen(q, k, v, starts_q, starts_k, more["seqused_k"], most_q, most_k, scale, left, right)
        return out, lse, unused, unused, unused
    starts_q, starts_k = (torch.arange(len(x) + 1, dtype=torch.int32) * x.shape[1] for x in (q, k))
    lengths = starts_q, starts_k, starts_k.diff(), q.shape[1], max(q.shape[1], k.shape[1])
    out, lse, unused = varlen(*(x.flatten(0, 1) for x in (q, k, v)), *lengths, scale, left, right)
    return out.view(q.shape), lse.unflatten(1, q.shape[:2]).transpose(0, 1), unused, unused, unused


def with_heads_first(q, k, v, *arguments, **options):
    """The operator in torch_musa."""
    out, *others = flash_attention_forward(*(x.transpose(1, 2) for x in (q, k, v)), *arguments, **options)
    return out.transpose(1, 2), *others


def without_groups(q, k, *arguments, **options):
    """The operator in the oldest PyTorch for ROCm."""
    assert q.shape[2] == k.shape[2]
    return flash_attention_forward(q, k, *arguments, **options)
