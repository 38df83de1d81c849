"""Tiny seeded models, and their comparison with eager attention."""

import copy
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

VOCABULARY, WINDOW = 97, 6

# Weights this large make attention sharp enough that a wrong mask or option moves the logits.
COMMON = {"vocab_size": VOCABULARY, "initializer_range": 0.15, "pad_token_id": 0, "bos_token_id": None}
COMMON |= {"eos_token_id": None, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
ENCODER = {"intermediate_size": 64, "max_position_embeddings": 256}
DECODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 32}
SLIDING = DECODER | {"sliding_window": WINDOW}
M_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
# An indexer of many heads leaves no ties among its scores, which two runs might break differently.
SPARSE = ENCODER | {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 24, "mlp_layer_types": ["dense"] * 2}
SPARSE |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
SPARSE |= {"index_topk": 5, "index_head_dim": 16, "index_n_heads": 32}
QWEN4 = DECODER | {"layer_types": ["indexed_attention"] * 2, "hc_count": 2, "hc_lowrank": 8, "rope_parameters": M_ROPE}
QWEN4 |= {
    "head_dim": 16,
    "indexer_n_heads": 32,
    "indexer_head_dim": 16,
    "indexer_budget": 4,
    "indexer_compress_ratio": 2,
}
GEMMA4 = SLIDING | {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 512}
GEMMA4 |= {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8}
CONFIGS: dict[str, dict[str, Any]] = {
    "llama": DECODER,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
    "mistral": SLIDING,
    "gemma2": SLIDING | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16},
    # Every token takes both experts, so that rounding cannot change the routing.
    "gpt_oss": SLIDING | {"num_local_experts": 2, "num_experts_per_tok": 2, "max_position_embeddings": 131072},
    # These two state their window in their masks alone: one in every layer, the other in every second.
    "phimoe": SLIDING | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "qwen2_moe": SLIDING | {"use_sliding_window": True, "mlp_only_layers": [0, 1]},
    "diffllama": DECODER,
    "llama4_text": DECODER | {"attention_chunk_size": WINDOW, "intermediate_size_mlp": 64, "moe_layers": []},
    "bert": ENCODER,
    "modernbert": ENCODER | {"local_attention": WINDOW, "cls_token_id": 1, "sep_token_id": 2},
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 4, "init_std": 0.15, "forced_eos_token_id": None},
    "roberta": ENCODER | {"pad_token_id": 1},
    "persimmon": ENCODER,  # Its layers keep position_ids from the attention function.
    "qwen2_vl_text": ENCODER | {"num_key_value_heads": 2, "rope_parameters": M_ROPE},
    "gpt_bigcode": {},
    "lfm2": DECODER | {"layer_types": ["conv", "full_attention"]},
    "layoutlm": ENCODER,  # It builds its own mask.
    "gemma4_text": GEMMA4,
    "deepseek_v32": SPARSE,
    "glm_moe_dsa": SPARSE | {"indexer_types": ["full", "shared"]},
    "hy_v4": SPARSE | {"indexer_types": ["full", "shared"], "hc_mult": 2},  # It has sinks.
    "qwen4_text": QWEN4,
    "clip_text_model": ENCODER | {"eos_token_id": 2},
    "bloom": {},
    "t5": {"d_ff": 64},
}
DECODERS = ["llama", "gpt2", "mistral", "gemma2", "gpt_oss"]


class Target(NamedTuple):
    device: str
    dtype: torch.dtype


@cache
def _seeded(name: str) -> Any:
    headless = ("bert", "modernbert", "roberta", "qwen2_vl_text", "layoutlm", "bart", "t5", "clip_text_model")
    factory = AutoModel if name in headless else AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        config = AutoConfig.for_model(name, **COMMON | CONFIGS[name])
        model = factory.from_config(config, attn_implementation="eager", experts_implementation="eager")
        for key, parameter in model.named_parameters():
            if key.endswith("sinks"):
                torch.nn.init.normal_(parameter, 2.0, 1.0)
    return model.bfloat16().float().eval()  # The same weights in either type.


def tiny(name: str, attention: str = "harken", device: str = "cpu", dtype: torch.dtype = torch.float32) -> Any:
    model = copy.deepcopy(_seeded(name)).to(device, dtype)
    model.config._attn_implementation = attention
    return model


def random_tokens(*shape: int, device: str = "cpu") -> Tensor:
    return torch.randint(3, VOCABULARY, shape).to(device)


def padding_mask(lengths: list[int], side: str, device: str = "cpu") -> Tensor:
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long().to(device)
    return mask.flip(1) if side == "left" else mask


def gradients(model: Any, loss: Tensor) -> Tensor:
    """Each parameter's gradient has the same weight, so that the sinks' is not lost among the others."""
    loss.backward()
    watched = ("q_proj.weight", "k_proj.weight", "v_proj.weight", "c_attn.weight", "sinks", "key.weight")
    watched += ("q_b_proj.weight", "kv_b_proj.weight")
    found = [
        p.grad.flatten().float() / p.numel() ** 0.5
        for key, p in model.named_parameters()
        if key.endswith(watched) and "indexer" not in key
    ]
    return torch.cat(found)


def forced_logits(model: Any, prompt: Tensor, mask: Tensor, following: Tensor, **options: Any) -> Tensor:
    """The logits of `generate` when made to choose `following`, so that a near tie cannot part two runs."""
    result = model.generate(
        prompt,
        attention_mask=mask,
        max_new_tokens=following.shape[1],
        prefix_allowed_tokens_fn=lambda row, so_far: [int(following[row, len(so_far) - prompt.shape[1]])],
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(result.logits, 1)


def relative_error(result: Tensor, truth: Tensor) -> float:
    return ((result.float() - truth).norm() / truth.norm()).item()


def assert_as_good(ours: Tensor, truth: Tensor, eager: Tensor) -> None:
    """In float32, within the contract's bound for one call. In bfloat16, within twice eager attention's own error."""
    bound = max(5e-5, 2 * relative_error(eager, truth))
    error = relative_error(ours, truth)
    assert error <= bound < 0.2, f"the error is {error:.1e} and its bound {bound:.1e}"


def assert_matches_eager(
    name: str,
    target: Target,
    run: Callable[[Any], Tensor],
    reference: Callable[[Any], Tensor] | None = None,
    attention: str = "harken",
) -> None:
    reference = reference or run
    truth = reference(tiny(name, "eager", target.device))
    eager = truth if target.dtype == torch.float32 else reference(tiny(name, "eager", *target))
    assert_as_good(run(tiny(name, attention, *target)), truth, eager)


@torch.no_grad()
def assert_batching_matches_eager(name: str, target: Target, attention: str, graphs: bool) -> None:
    """Continuous batching with more requests than fit in a batch, and prompts longer than a step."""
    prompts = [random_tokens(length).tolist() for length in (3, 40, 1, 17, 9, 2, 5)]
    generation = GenerationConfig(max_new_tokens=8, do_sample=False, eos_token_id=-1)
    batching = ContinuousBatchingConfig(
        page_size=16,
        num_blocks=64,
        max_batch_tokens=32,
        max_requests_per_batch=4,
        return_logprobs=True,
        use_cuda_graph=graphs,
    )
    model = tiny(name, attention, *target)
    used = set()
    model.register_forward_pre_hook(lambda *_: used.add(model.config._attn_implementation))
    results = list(model.generate_batch(prompts, generation, batching).values())
    assert used == {attention}
    assert [len(result.generated_tokens) for result in results] == [8] * len(prompts)

    def scores(eager: Any) -> Tensor:
        rows = [prompt + result.generated_tokens[:-1] for prompt, result in zip(prompts, results, strict=True)]
        logits = torch.cat([eager(torch.tensor([row], device=target.device)).logits[0, -8:] for row in rows])
        return logits.float().log_softmax(1).cpu()

    truth, own = scores(tiny(name, "eager", target.device)), scores(tiny(name, "eager", *target))
    bound = max(5e-5, 2 * (own - truth).abs().max())
    chosen = truth.gather(1, torch.tensor([result.generated_tokens for result in results]).view(-1, 1))[:, 0]
    assert (torch.tensor([result.logprobs for result in results]).flatten() - chosen).abs().max() <= bound
    assert (truth.amax(1) - chosen).max() <= bound
