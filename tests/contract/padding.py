"""Calls whose sequences have more rows than they use. The unused rows hold NaN."""

from dataclasses import dataclass

import torch

from contract.calls import NAN, packed, starts


@dataclass
class Padded:
    """A call, and where the batch's queries and keys lie among its rows."""

    call: dict
    q_rows: torch.Tensor
    k_rows: torch.Tensor

    def spread(self, rows, like):
        """The batch's rows at their places in the call's q or k, as `like` says, with NaN between."""
        shape, places = self.call[like].shape[:-2], self.q_rows if like == "q" else self.k_rows
        return _spread(rows, places, shape)


def _spread(rows, places, shape):
    memory = rows.new_full((shape.numel(), *rows.shape[1:]), NAN if rows.is_floating_point() else 0)
    memory[places] = rows
    return memory.unflatten(0, shape)


def _places(lengths, rooms):
    sequence = torch.repeat_interleave(lengths)
    return starts(rooms)[sequence] + torch.arange(len(sequence)) - starts(lengths)[sequence]


def padded_dense(batch, used=("seqused_k",), spare=3):
    """The sides that `used` does not name must have equal lengths."""
    call, places = dict(batch.options), {}
    for side, names, lengths in (("q", "q", batch.q_lens), ("k", "kv", batch.k_lens)):
        room = int(lengths.max())
        if f"seqused_{side}" in used:
            call[f"seqused_{side}"], room = lengths.int(), room + spare
        places[side] = _places(lengths, torch.full_like(lengths, room))
        call |= {name: _spread(getattr(batch, name), places[side], torch.Size((len(lengths), room))) for name in names}
    call |= {name: _spread(rows, places["q"], call["q"].shape[:2]) for name, rows in batch.beside_q.items()}
    call["out"] = call["q"].new_full((*call["q"].shape[:-1], batch.v.shape[-1]), NAN)
    return Padded(call, places["q"], places["k"])


def padded_packed(batch, layout=packed):
    """Up to 200 unused queries follow each sequence, which is more than a tile, and 5 more end q."""
    rooms = batch.q_lens + torch.tensor([3, 0, 200, 1]).repeat(len(batch.q_lens))[: len(batch.q_lens)]
    call, q_rows = layout(batch), _places(batch.q_lens, rooms)
    q = _spread(batch.q, q_rows, torch.Size([int(rooms.sum()) + 5]))
    call |= {"q": q, "out": q.new_full((*q.shape[:-1], batch.v.shape[-1]), NAN)}
    call |= {name: _spread(rows, q_rows, q.shape[:1]) for name, rows in batch.beside_q.items()}
    call |= {"cu_seqlens_q": starts(rooms).int(), "seqused_q": batch.q_lens.int()}
    k_starts = starts(batch.k_lens) if call["cu_seqlens_k"] is None else call["cu_seqlens_k"]
    return Padded(call, q_rows, _places(batch.k_lens, k_starts.diff().long()))
