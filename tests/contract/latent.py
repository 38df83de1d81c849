"""Batches and calls for MLA, whose keys and values are columns of one latent row, and with lists of keys."""

from dataclasses import replace

import torch

from contract.caches import CACHES
from contract.calls import fetch, launch, seeded, to_device

STRAYS = (-1, -1, -7, -(2**31), 2**31 - 1)


def with_qv(batch):
    qv = torch.randn(*batch.q.shape[:2], batch.v.shape[2], generator=seeded(7)).to(batch.q.dtype)
    return replace(batch, beside_q=batch.beside_q | {"qv": qv})


def with_lists(batch, entries, lists=1):
    """Random keys in any order, some of them twice. About a quarter are outside the sequence."""
    shape, generator = (len(batch.q), lists, entries), seeded(8)
    ends = batch.k_lens.repeat_interleave(batch.q_lens)[:, None, None]
    keys = (torch.rand(shape, generator=generator) * (ends * 1.1 + 1)).long()
    strays = torch.tensor(STRAYS)[torch.randint(len(STRAYS), shape, generator=generator)]
    return with_indices(batch, keys.where(torch.rand(shape, generator=generator) > 0.15, strays).int())


def with_indices(batch, key_indices):
    return replace(batch, beside_q=batch.beside_q | {"key_indices": key_indices})


def latent(batch):
    """Its values are its keys' first columns."""
    return replace(batch, v=batch.k[..., : batch.v.shape[-1]])


def in_one_tensor(target, call):
    """The call on its device, with V the first columns of K's rows, or with qv the columns before them."""
    call = to_device(target, call)
    k, v = CACHES if "k_cache" in call else "kv"
    columns = call[v].shape[-1]
    if "qv" not in call:
        return call | {v: call[k][..., :columns]}
    rows = torch.cat([call[v], call[k]], -1)
    return call | {k: rows[..., columns:], v: rows[..., :columns]}


def run_latent(target, call):
    return fetch(*launch(in_one_tensor(target, call)))
