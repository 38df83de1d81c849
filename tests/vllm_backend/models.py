"""Tiny seeded models. Their weights are large enough for every detail of attention to show in the logits."""

import torch
import transformers

from vllm_backend.engines import VOCABULARY

WINDOW = 24
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 8192,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GQA = SIZES | {"num_key_value_heads": 2, "head_dim": 64}
ALTERNATING = GQA | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = SIZES | {"num_key_value_heads": 4, "q_lora_rank": 32, "first_k_dense_replace": 2, "kv_lora_rank": 512}
LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 64, "v_head_dim": 32, "initializer_range": 0.1}


def save(folder, architecture, **config):
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**config, attn_implementation="eager")).eval()
    for name, weights in model.named_parameters():
        if "sink" in name:
            torch.nn.init.normal_(weights, 3.0)
        if architecture == "Gemma4ForCausalLM" and "q_norm" in name:  # It has no other scale for its scores.
            torch.nn.init.constant_(weights, 2 * len(weights) ** -0.5)
    model.bfloat16().save_pretrained(folder)
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    if architecture == "BloomForCausalLM":  # vLLM's GELU is exact, and transformers' approximate.
        for block in model.transformer.h:
            block.mlp.gelu_impl = torch.nn.GELU()
    return model


def save_tokenizer(folder):
    """For the models that vLLM does not start without one. Prompts are tokens all the same."""
    words = ["<|endoftext|>", "<|startoftranscript|>", *map(chr, range(258, 256 + VOCABULARY))]
    tokenizer = transformers.WhisperTokenizer({word: token for token, word in enumerate(words)}, [])
    tokenizer.save_pretrained(folder)


def llama(folder, **config):
    return save(folder, "LlamaForCausalLM", **GQA | config)
