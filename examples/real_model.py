"""Saves the Q, K and V that every layer of a language model gives to attention, for `harken check`.

python examples/real_model.py smollm.safetensors    # needs PyTorch and transformers
harken check smollm.safetensors --causal            # needs only safetensors
"""

import argparse
from collections import defaultdict
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AttentionInterface, AutoModel, AutoTokenizer

import harken

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

REPORT = """\
Summarise this report for the harbour committee in three sentences, and list the decisions that it asks for.

The ferry between the town quay and the island made 2,914 crossings last year, 61 fewer than planned. Fog accounted for
38 of the cancellations, a cracked rudder bearing for 17, and a shortage of crew in August for the rest. Passenger
numbers rose all the same, from 84,200 to 91,750, mostly because the island school now sends its older pupils to the
mainland on three days of the week. The first sailing of the morning is full on those days, and on eleven occasions
people were left on the slipway to wait fifty minutes for the next one.

The boat is thirty-one years old. Its hull was surveyed in March and found sound, but the engines burn a fifth more
fuel than they did a decade ago, and spare parts have to be made to order. The yard has quoted for two options. New
diesel engines would take six weeks to fit and would last for the remaining life of the hull. An electric drive would
cost twice as much and take four months, and the quay would need a charging cable, but running costs would fall by
more than half. A regional grant could cover forty per cent of the second option if we apply before the end of June.

Meanwhile the channel is silting up. At the lowest spring tides there is now less than half a metre of water under the
keel at the island end, and the skippers have twice had to wait offshore. Dredging is not allowed between April and
July, when terns nest on the sandbar, so the work must be booked for the autumn or put off for another year.

Fares have not changed for five years. Islanders have told us that they would accept a small rise in return for a late
sailing on Fridays, while the shopkeepers fear that any rise will keep day visitors away."""

CODE = """\
This function should return the median of a list, but it is wrong for some inputs. Find the mistakes and fix them.

def median(values):
    values.sort()
    middle = len(values) / 2
    if len(values) % 2 == 0:
        return values[middle]
    return (values[middle] + values[middle + 1]) / 2"""

PUZZLE = "A train leaves at 9:40 and covers 210 km at 84 km/h, with one stop of twelve minutes. When does it arrive?"

PROMPTS = ["Why is the sea salty?", REPORT, CODE, PUZZLE]


@torch.no_grad()
def capture() -> dict[str, torch.Tensor]:
    """Each layer's tensors after the rotary embedding, with the prompts packed end to end."""
    seen: dict[str, list[torch.Tensor]] = defaultdict(list)

    def record(layer: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any, **__: Any) -> Any:
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))  # transformers holds them as [B, H, S, D].
        for name, tensor in zip("qkv", (q, k, v), strict=True):
            seen[f"layer{layer.layer_idx}.{name}"].append(tensor[0].bfloat16())
        return harken.flash_attn_func(q, k, v, causal=True), None

    AttentionInterface.register("record", record)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModel.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="record")
    lengths = []
    for prompt in PROMPTS:
        chat = [{"role": "user", "content": prompt}]
        tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        model(torch.tensor([tokens]))
        lengths.append(len(tokens))
    print(f"Captured {len(seen) // 3} layers on prompts of {lengths} tokens.")
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    return {"cu_seqlens": offsets} | {name: torch.cat(parts) for name, parts in seen.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="the safetensors file to write")
    file = parser.parse_args().file
    if file.is_dir() or not file.parent.is_dir():
        parser.error(f"{file} must name a file in a folder that exists")
    save_file(capture(), file)
