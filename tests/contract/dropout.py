"""What a call with dropout must give, under the mask that its s_dmask shows."""

import torch

from contract.calls import INF, function_for, to_device
from contract.gradients import plain_attention, sequences_of
from harken.check.accuracy import EPSILON, SMALLEST_STEP


def with_s_dmask(target, call, seed=0):
    torch.manual_seed(seed)
    return [x.cpu() for x in function_for(call)(**to_device(target, call), return_attn_probs=True)]


def assert_dropped_out(target, batch, out, kept):
    want, _ = plain_attention(
        batch, batch.q.double(), batch.k.double(), batch.v.double(), batch.options.get("learnable_sink"), kept
    )
    assert ((out - want).norm(dim=-1) <= 2 * EPSILON[target.dtype_name] * want.norm(dim=-1)).all()


def assert_signed_weights(target, batch, s_dmask):
    want, visible = torch.zeros(s_dmask.shape, dtype=torch.float64), torch.zeros(s_dmask.shape, dtype=torch.bool)
    for index, scores in sequences_of(batch, batch.q.double(), batch.k.double()):
        if scores.numel():
            place = index, slice(None), slice(scores.shape[1]), slice(scores.shape[2])
            want[place], visible[place] = (scores - scores.amax(-1, keepdim=True)).exp().nan_to_num(), scores > -INF
    torch.testing.assert_close(
        s_dmask.abs().double(), want, rtol=EPSILON[target.dtype_name], atol=SMALLEST_STEP[target.dtype_name]
    )
    assert not s_dmask[~visible].signbit().any()
