"""Each kind of attention that the back end declares, on a model that has it."""

import pytest
import torch
import transformers

import harken
from vllm_backend.engines import assert_as_accurate, assert_follows, engine, generate, layers, logprobs, prompts
from vllm_backend.models import ALTERNATING, GQA, SIZES, WINDOW, llama, save, save_tokenizer

# Longer than a step's 64 tokens, so that prefills are chunked and share their steps with decodes.
LENGTHS = 5, 150, 33, 70, 1
SHARED_CACHE = ALTERNATING | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 0,
}
DECODERS = {
    "gqa": ("LlamaForCausalLM", GQA),
    "window and softcap": (
        "Gemma2ForCausalLM",
        ALTERNATING | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16},
    ),
    "sinks": ("GraniteSWAForCausalLM", ALTERNATING | {"head_dim": 16, "attention_multiplier": 0.25}),
    "alibi": ("BloomForCausalLM", SIZES),
    "chunks": (
        "Llama4ForCausalLM",
        GQA
        | {
            "attention_chunk_size": 32,
            "no_rope_layers": [1, 0],
            "moe_layers": [],
            "interleave_moe_layer_step": 3,
            "intermediate_size_mlp": 64,
        },
    ),
    "shared cache and heads of 512": ("Gemma4ForCausalLM", SHARED_CACHE),
}


@pytest.mark.parametrize(("architecture", "config"), DECODERS.values(), ids=DECODERS.keys())
def test_decoder(architecture, config, tmp_path):
    model = save(tmp_path, architecture, **config)
    # vLLM makes the chunks on the host, so a graph cannot replay them.
    with engine(tmp_path, **{"enforce_eager": True} if "attention_chunk_size" in config else {}) as llm:
        assert_follows(model, generate(llm, prompts(*LENGTHS)))


def test_a_layer_that_shares_a_cache_does_not_write_it(tmp_path):
    save(tmp_path, "Gemma4ForCausalLM", **SHARED_CACHE)
    with engine(tmp_path) as llm:
        assert [layer.kv_sharing_target_layer_name is not None for layer in layers(llm)] == [False, False, True, True]
        for layer in layers(llm):
            cache = torch.zeros_like(layer.kv_cache[:1])
            rows = cache.new_ones(1, layer.num_kv_heads, layer.head_size)
            layer.impl.do_kv_cache_update(layer, rows, rows, cache, cache.new_zeros(1, dtype=torch.int64))
            assert cache.any() == (layer.kv_sharing_target_layer_name is None)


@pytest.mark.parametrize("layout", ["LBNHC", "LBHNC", "BLHNC"])
def test_prefix_caching_in_each_layout(layout, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", layout)
    model = llama(tmp_path)
    prefix, *ends = prompts(70, 9, 30, 1)
    with engine(tmp_path) as llm:
        generate(llm, [prefix])
        results = generate(llm, [prefix + end for end in ends])
    assert [result.num_cached_tokens for result in results] == [64] * 3
    assert_follows(model, results)


def test_requests_that_share_a_long_prefix(tmp_path, monkeypatch):
    hints = set()

    def attend(*arguments, **options):
        hints.add(options["share_prefixes"])
        return harken.flash_attn_varlen_func(*arguments, **options)

    monkeypatch.setattr("harken.integrations.vllm.layer.flash_attn_varlen_func", attend)
    model = llama(tmp_path)
    prefix, *ends = prompts(660, 9, 30, 1)
    with engine(tmp_path, max_model_len=1024) as llm:
        generate(llm, [prefix], new=1)
        results = generate(llm, [prefix + end for end in ends])
    assert hints == {True}
    assert [result.num_cached_tokens for result in results] == [656] * 3
    assert_follows(model, results)


def test_speculative_decoding_with_a_draft_model(tmp_path):
    model = llama(tmp_path / "target")
    # A slightly different model, so that some of its tokens are accepted and some are not.
    draft = llama(tmp_path / "draft")
    for near, exact in zip(draft.parameters(), model.parameters(), strict=True):
        near.data = exact.data + 0.1 * near.data
    draft.save_pretrained(tmp_path / "draft")
    drafting = {"method": "draft_model", "model": str(tmp_path / "draft"), "num_speculative_tokens": 3}
    with engine(tmp_path / "target", speculative_config=drafting, disable_log_stats=False) as llm:
        results = generate(llm, prompts(5, 70), new=12)
        counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    assert 0 < counts["vllm:spec_decode_num_accepted_tokens"] < counts["vllm:spec_decode_num_draft_tokens"]
    assert_follows(model, results)


WHISPER = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
ENCODERS = {
    "whole": ("BertModel", SIZES),
    "two-sided window": (
        "ModernBertModel",
        SIZES | {"local_attention": WINDOW, "global_attn_every_n_layers": 2, "cls_token_id": 1, "sep_token_id": 2},
    ),
}


@pytest.mark.parametrize(("architecture", "config"), ENCODERS.values(), ids=ENCODERS.keys())
def test_encoder(architecture, config, tmp_path):
    model = save(tmp_path, architecture, **config)
    batch = prompts(5, 60, 33, 1)
    pooling = {"task": "token_embed", "use_activation": False}
    save_tokenizer(tmp_path)
    options = {"runner": "pooling", "pooler_config": pooling, "max_num_batched_tokens": 256}
    with engine(tmp_path, skip_tokenizer_init=False, **options) as llm:
        results = llm.encode([{"prompt_token_ids": prompt} for prompt in batch], pooling_task="token_embed")

    def compute(model):
        return torch.cat([model(torch.tensor([prompt])).last_hidden_state[0] for prompt in batch])

    assert_as_accurate(torch.cat([result.outputs.data.float().cpu() for result in results]), compute, model)


def test_cross_attention(tmp_path):
    tokens = {name: SIZES[name] for name in ("vocab_size", "pad_token_id", "bos_token_id", "eos_token_id")}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in WHISPER.items()}
    model = save(
        tmp_path,
        "WhisperForConditionalGeneration",
        d_model=64,
        init_std=0.15,
        decoder_start_token_id=1,
        **sizes,
        **tokens,
    )
    features = transformers.WhisperFeatureExtractor()
    features.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    sounds = [torch.randn(samples).numpy() for samples in (16000, 200000)]
    batch = [
        {
            "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": (sound, 16000)}},
            "decoder_prompt": [1, *prompt],
        }
        for sound, prompt in zip(sounds, prompts(3, 20), strict=True)
    ]
    with engine(tmp_path, skip_tokenizer_init=False, max_num_batched_tokens=3000) as llm:
        results = generate(llm, batch)

    def compute(model):
        steps = []
        for sound, result in zip(sounds, results, strict=True):
            heard = features(sound, sampling_rate=16000, return_tensors="pt").input_features.to(model.dtype)
            said = torch.tensor([[*result.prompt_token_ids, *result.outputs[0].token_ids[:-1]]])
            steps.append(model(heard, decoder_input_ids=said).logits[0, len(result.prompt_token_ids) - 1 :])
        return torch.cat(steps).float().log_softmax(-1)

    assert_as_accurate(torch.cat([logprobs(result) for result in results]), compute, model)
