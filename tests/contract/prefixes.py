"""Batches whose sequences start with the same keys, and paged calls in which those are the same pages."""

import torch

from contract.calls import NAN, keys_in_use, paged


def with_prefixes(batch, prefixes):
    """Each of `prefixes` is (keys, sequences): all of those get the first one's first keys and values."""
    for keys, (first, *others) in prefixes:
        for rows in (batch.k, batch.v):
            for other in others:
                rows[batch.k_rows(other)][:keys] = rows[batch.k_rows(first)][:keys]
    return batch


def sharing_pages(batch, prefixes, call):
    """Points the tables of a call from `paged` at one copy of each page that lies wholly within a prefix.

    The other copies become NaN. A page that is left of a window in part is not shared, as its slots there are NaN.
    """
    page_size, width = call["k"].shape[1], call["block_table"].shape[1]
    _, sequence, position = keys_in_use(batch)
    filled = torch.bincount(sequence * width + position // page_size, minlength=len(batch.k_lens) * width)
    is_full = filled.view(-1, width) == page_size
    tables = {"k": call["block_table"], "v": call.get("v_block_table", call["block_table"])}
    before = {name: table[is_full].long() for name, table in tables.items()}
    for keys, sequences in prefixes:
        rows, columns = torch.tensor(sequences), torch.arange(keys // page_size)
        has_page = is_full[rows[:, None], columns]
        for table in tables.values():
            entries = table[rows[:, None], columns]
            table[rows[:, None], columns] = torch.where(has_page, entries[has_page.int().argmax(0), columns], entries)
    for name, table in tables.items():
        dropped = before[name][~torch.isin(before[name], table[is_full])]
        call[name][dropped] = call[name].new_full((), NAN)
    return call


def paged_with_prefixes(batch, prefixes, page_size=16, **paging):
    return sharing_pages(batch, prefixes, paged(batch, page_size, **paging))
