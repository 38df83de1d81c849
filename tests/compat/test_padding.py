"""bert_padding, against answers written out."""

import pytest
import torch

from harken import InvalidArgument

MASK = [[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1]]


@pytest.fixture
def padding(flash_attn):
    return flash_attn.bert_padding


def test_unpadding_and_padding_again_zeroes_the_padding_and_its_gradient(padding, device):
    states, mask = torch.randn(3, 4, 2, 5, device=device, requires_grad=True), torch.tensor(MASK, device=device)
    tokens, indices, starts, longest, used = padding.unpad_input(states, mask)
    assert (indices.tolist(), starts.tolist(), longest, used.tolist()) == (
        [0, 1, 9, 10, 11],
        [0, 2, 2, 5],
        3,
        [2, 0, 3],
    )
    assert (starts.dtype, used.dtype, type(longest)) == (torch.int32, torch.int32, int)
    assert torch.equal(tokens, states[mask.bool()])
    padded, incoming = padding.pad_input(tokens, indices, 3, 4), torch.randn_like(states)
    assert torch.equal(padded, states * mask[..., None, None])
    assert torch.equal(torch.autograd.grad(padded, states, incoming)[0], incoming * mask[..., None, None])


def test_unused_tokens_take_up_room_but_are_not_counted(padding):
    unused = torch.tensor([[0, 0, 1, 0], [1, 0, 0, 0], [0, 0, 0, 0]])
    tokens, _, starts, _, used = padding.unpad_input(torch.arange(12).view(3, 4), torch.tensor(MASK), unused)
    assert (tokens.tolist(), starts.tolist(), used.tolist()) == ([0, 1, 2, 4, 9, 10, 11], [0, 3, 4, 7], [2, 0, 3])


def test_a_row_may_hold_several_sequences(padding, device):
    states, lengths = torch.arange(8, device=device).view(2, 4), torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    tokens, indices, starts, longest = padding.unpad_input_for_concatenated_sequences(states, lengths.to(device))
    assert tokens.tolist() == indices.tolist() == [0, 1, 2, 4, 5, 6, 7]
    assert (starts.tolist(), longest) == ([0, 1, 3, 7], 4)


def test_trainers_pick_rows_of_rearranged_tensors(padding):
    rows = padding.rearrange(torch.arange(6.0).view(2, 3, 1), "b s ... -> (b s) ...").requires_grad_()
    assert padding.index_first_axis(rows, torch.tensor([5, 1])).tolist() == [[5], [1]]
    picked, residual = padding.index_first_axis_residual(rows, torch.tensor([5, 1]))
    assert torch.autograd.grad(picked.sum() + residual.sum(), rows)[0].flatten().tolist() == [1, 2, 1, 1, 1, 2]


def test_wrong_input_is_refused(padding):
    states = torch.ones(2, 4, 8)
    with pytest.raises(InvalidArgument, match=r"attention_mask has shape \[3, 4\]; expected \[2, 4\]"):
        padding.unpad_input(states, torch.tensor(MASK))
    with pytest.raises(InvalidArgument, match="attention_mask is of type NoneType"):
        padding.unpad_input(states, None)
    with pytest.raises(InvalidArgument, match="a row that sums to over 4"):
        padding.unpad_input_for_concatenated_sequences(states, torch.full((2, 4), 2))
    with pytest.raises(InvalidArgument, match=r"indices has shape \[3\]; expected \[2\]"):
        padding.pad_input(states, torch.arange(3), 2, 4)
    with pytest.raises(InvalidArgument, match=r"indices has dtype torch\.bool"):
        padding.index_first_axis(states, torch.tensor([True, False]))
