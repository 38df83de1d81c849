"""What an architecture needs that the names of its fields and arguments do not tell."""

from collections.abc import Callable
from typing import Any

import torch
from torch import randn

from integrations.models import padding_mask

# Their eager attention is wrong: the first adds a boolean mask to its scores, the second negates an additive one.
REFERENCES = dict.fromkeys(["seamless_m4t_v2", "nemotron_asr_streaming", "nemotron_asr_streaming_encoder"], "sdpa")
# Parts that are causal only by the mask that their whole hands them.
SKIPPED = {"BltGlobalTransformer", "BltLocalEncoder"}

HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
TWO_EXPERTS = {"num_experts": 2, "top_k_experts": 2, "moe_intermediate_size": 32}
SMALL_SAM = {"image_size": 64, "global_attn_indexes": [1], "window_size": 2}
VOCABULARY_MAP = {"vocabulary_map": {"<image>": 250, "<|extra_200|>": 251, "<|image token|>": 252}}
OVERRIDES: dict[str, dict[str, Any]] = {
    "BambaConfig": {"attn_layer_indices": [1], "mamba_d_head": 64},
    "BltConfig": {"encoder_hash_byte_group_vocab": 50, "use_cache": False},
    "ChameleonConfig": VOCABULARY_MAP,
    "CohereAsrV2AlignmentHeadConfig": {"word_timestamp_layer": 1},
    "CohereCompassTextConfig": {"rope_parameters": {"full_attention": ROPE | {"mrope_section": [22, 22, 20]}}},
    "DbrxConfig": {"attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "DeepseekOcr2TextConfig": {"mlp_layer_types": ["dense", "sparse"]},
    "DiffusionGemmaTextConfig": TWO_EXPERTS,
    "DoryConfig": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1, "num_hidden_layers": 3}
    | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    "Dots1Config": {"n_shared_experts": 1},
    "Emu3Config": VOCABULARY_MAP,
    "EfficientLoFTRConfig": {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 8},
    "EsmConfig": {"pad_token_id": 1, "mask_token_id": 2},
    "FalconH1Config": {"mamba_d_ssm": 512, "mamba_d_head": 64},
    "Gemma3nTextConfig": {"num_kv_shared_layers": 0, "intermediate_size": 256},
    "Gemma4TextConfig": {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"num_kv_shared_layers": 2, "per_layer_config": None},
    "Glm5NextTextConfig": {"index_kpool": 2},
    "GraniteMoeHybridConfig": HYBRID | {"mamba_d_head": 64},
    "HunYuanDenseV1Config": {"head_dim": 128},
    "HunYuanMoEV1Config": {"head_dim": 128},
    "HunYuanVLTextConfig": {"head_dim": 128, "rope_parameters": ROPE | {"mrope_section": [16] * 4}},
    "JambaConfig": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "Kolibri1_1Config": {"num_hidden_layers": 5, "layer_types": None, "index_layers": [4], "index_num_heads": 1}
    | {"kv_source_layers": [0, 1, 2, 3, 4], "index_compression": 2, "index_num_local_tokens": 2}
    | {"index_num_sink_tokens": 1, "index_pool_size": 16},
    "LayoutLMv3Config": {"coordinate_size": 32, "shape_size": 64},
    "Lfm2MoeConfig": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "Llama4VisionConfig": {"image_size": 56, "intermediate_size": 1024, "projector_input_dim": 256},
    "MiniMaxM3VLTextConfig": {"layer_types": ["indexed_attention", "full_attention"], "index_n_heads": 1}
    | {"index_block_size": 3, "index_topk_blocks": 2},
    "MinistralConfig": {"head_dim": 128},
    "MllamaTextConfig": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "MllamaVisionConfig": {
        "image_size": 28,
        "supported_aspect_ratios": None,
        "intermediate_layers_indices": [0],
        "vision_output_dim": 512,
    },
    "MoonshineStreamingConfig": {"num_key_value_heads": 2},
    "PatchTSMixerConfig": {"self_attn": True},
    "Qwen4ExpTextConfig": {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 256}
    | {"indexer_budget": 4, "indexer_compress_ratio": 2},
    "Phi4MultimodalAudioConfig": {"ext_pw_out_channel": 256, "depthwise_separable_out_channel": 256},
    "RecurrentGemmaConfig": {"num_hidden_layers": 3, "attention_window_size": 6},
    "Sam3ViTConfig": {"image_size": 112, "window_size": 4, "global_attn_indexes": [1]},
    "SamConfig": {"vision_config": SMALL_SAM | {"num_hidden_layers": 2}, "prompt_encoder_config": {"image_size": 64}},
    "SamHQVisionConfig": SMALL_SAM,
    "SamHQPromptEncoderConfig": {"image_size": 64},
    "Sam3TrackerPromptEncoderConfig": {"image_size": 112},
    "Sam3VisionConfig": {"backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]]},
    "Sapiens2Config": {"num_hidden_layers": 2, "num_key_value_heads_per_layer": [2, 1]},
    "Step3p7TextConfig": {"sliding_window": 6},
    "UnlimitedOcrSamVisionConfig": SMALL_SAM,
    "VitPoseBackboneConfig": {"num_experts": 1, "image_size": [64, 64]},
    "XmodConfig": {"default_language": "en_XX"},
    "ZambaConfig": {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "linear_attention", "hybrid"]}
    | {"attention_hidden_size": 512, "attention_head_dim": 256},
    "ZayaConfig": {"num_experts_per_tok": 1},
}


def _patches(width: int) -> dict[str, Any]:
    """Each begins with its row and its column."""
    places = torch.randint(1, 9, (2, 10, 2)).float()
    return {
        "flattened_patches": torch.cat([places, randn(2, 10, width)], 2),
        "attention_mask": padding_mask([10, 7], "right"),
    }


def _mllama(text: dict[str, Any]) -> dict[str, Any]:
    """The first tokens come before the image, which has two of its four tiles."""
    tiles = padding_mask([2, 4], "right")[:, None]
    crossed = tiles[:, None] * (torch.arange(text["input_ids"].shape[1]) > 5)[:, None, None]
    images = {"pixel_values": randn(2, 1, 4, 3, 28, 28), "aspect_ratio_ids": torch.tensor([[2], [6]])}
    return text | images | {"aspect_ratio_mask": tiles, "cross_attention_mask": crossed}


def _codes(books: int) -> Callable[[dict[str, Any]], dict[str, Any]]:
    return lambda text: {"input_ids": torch.randint(4, 28, (2 * books, 9)), "encoder_hidden_states": randn(2, 5, 256)}


def _series(_: object) -> dict[str, Any]:
    past = {"past_values": randn(2, 9), "past_time_features": randn(2, 9, 0), "past_observed_mask": torch.ones(2, 9)}
    return past | {"future_values": randn(2, 2), "future_time_features": randn(2, 2, 0)}


def _gemma4_patches(_: object) -> dict[str, Any]:
    places = torch.cartesian_prod(torch.arange(6), torch.arange(3)).repeat(2, 1, 1)
    places[1, 9:] = -1
    return {"pixel_values": torch.rand(2, 18, 768), "pixel_position_ids": places}


# From the inputs that a model's signature suggests to those that it takes.
INPUTS: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {
    "DiffusionGemmaForBlockDiffusion": lambda text: (
        text | {"decoder_attention_mask": torch.nn.functional.pad(text["attention_mask"], (0, 7), value=1)}
    ),
    "MuseGlimmerAssistantModel": lambda _: {
        "noise_embeds": randn(2, 4, 256),
        "context_hidden_states": randn(2, 9, 1280),
    },
    "InformerModel": _series,
    "TimeSeriesTransformerModel": _series,
    "DecisionTransformerGPT2Model": lambda text: {
        "inputs_embeds": randn(2, 13, 128),
        "attention_mask": text["attention_mask"],
    },
    "DiaForConditionalGeneration": lambda text: text | {"decoder_input_ids": torch.randint(4, 28, (2, 7, 9))},
    "Gemma4VisionModel": _gemma4_patches,
    "Idefics2PerceiverResampler": lambda _: {
        "context": randn(2, 9, 256),
        "attention_mask": padding_mask([9, 5], "right"),
    },
    "IdeficsForVisionText2Text": lambda text: (
        text
        | {
            "image_encoder_embeddings": randn(2, 1, 5, 256),
            "image_attention_mask": torch.ones(2, 13, 1, dtype=torch.long),
        }
    ),
    "Kosmos2_5VisionModel": lambda _: _patches(768),
    "KyutaiSpeechToTextModel": lambda text: text | {"input_ids": torch.randint(4, 28, (2, 13, 33))},
    "MllamaForConditionalGeneration": _mllama,
    "MusicgenForCausalLM": _codes(4),
    "MusicgenMelodyForCausalLM": _codes(4),
    "Phi4MultimodalAudioModel": lambda _: {
        "hidden_states": randn(2, 64, 80),
        "mask": torch.ones(2, 64, dtype=torch.bool),
    },
    "Pix2StructForConditionalGeneration": lambda text: text | _patches(768),
    "UdopForConditionalGeneration": lambda text: (
        text | {"bbox": torch.rand(2, 13, 4).sort().values, "pixel_values": randn(2, 3, 224, 224)}
    ),
    "VoxtralRealtimeTextModel": lambda text: text | {"t_cond": randn(1, 256)},
}
