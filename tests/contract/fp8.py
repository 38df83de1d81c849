"""Batches in FP8, and the contract's rounding to it by PyTorch's own conversions."""

from dataclasses import replace

import torch

from contract.calls import MIXED, random_batch

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# The type of K and V, and whether q has it too.
KINDS = {"e4m3": (E4M3, False), "e5m2": (E5M2, False), "e4m3 q": (E4M3, True)}
# Far from 1 and from each other, so that one which is dropped or mistaken for another shows.
DESCALES = {"q_descale": 0.5, "k_descale": 0.03, "v_descale": 7.0}


def rounded(x, dtype):
    largest = torch.finfo(dtype).max
    return x.float().clamp(-largest, largest).to(dtype)


def fp8_batch(target, kind, lengths=MIXED, heads=(4, 2), dims=(64, 64), varied=False, **options):
    """It stands for about standard normal values. With `varied`, each sequence and KV head has its own descales."""
    dtype, has_fp8_q = KINDS[kind]
    batch = replace(random_batch(target, lengths, heads, dims, **options), out_dtype=target.dtype)
    for name in "qkv" if has_fp8_q else "kv":
        descale = DESCALES[f"{name}_descale"]
        setattr(batch, name, rounded(getattr(batch, name).float() / descale, dtype))
        factors = torch.linspace(0.5, 1.5, len(batch.q_lens) * heads[1]).roll(ord(name)).view(heads[1], -1).T
        batch.options[f"{name}_descale"] = descale * factors if varied else descale
    return batch


def same_values(a, b):
    """Bit for bit, but that any NaN is as good as another."""
    is_nan = b.float().isnan()
    return torch.equal(a.float().isnan(), is_nan) and torch.equal(*(x.view(torch.uint8)[~is_nan] for x in (a, b)))
