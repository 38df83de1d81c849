"""What an architecture needs that the names of its fields and arguments do not tell."""

from collections.abc import Callable
from typing import Any

import torch
from torch import randn
from transformers import TimmWrapperConfig

from integrations.models import padding_mask

# Their eager attention is wrong: the first adds a boolean mask to its scores, the second negates an additive one.
REFERENCES = dict.fromkeys(["seamless_m4t_v2", "nemotron_asr_streaming", "nemotron_asr_streaming_encoder"], "sdpa")
# Parts that are causal only by the mask that their whole hands them.
SKIPPED = {"BltGlobalTransformer", "BltLocalEncoder"}
# Only a part of these uses the interface, so a user chooses harken for that part alone.
PARTS = {"git": {"vision_config": "harken"}}

HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
TWO_EXPERTS = {"num_experts": 2, "top_k_experts": 2, "moe_intermediate_size": 32}
SMALL_SAM = {"image_size": 64, "global_attn_indexes": [1], "window_size": 2}
VOCABULARY_MAP = {"vocabulary_map": {"<image>": 250, "<|extra_200|>": 251, "<|image token|>": 252}}
SMALL_HIERA = {"model_type": "sam2_hiera_det_model", "hidden_size": 32, "embed_dim_per_stage": [32, 64, 128, 256]}
SMALL_HIERA |= {"blocks_per_stage": [1, 1, 2, 1], "global_attention_blocks": [3]}
PYRAMID = {"backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]]}
SAM2_VISION = PYRAMID | {"backbone_config": SMALL_HIERA, "backbone_channel_list": [256, 128, 64, 32]}
SAM2_TRACKER = {"image_size": 128, "memory_attention_rope_feat_sizes": [8, 8]}
SAM2_TRACKER |= {"prompt_encoder_config": {"image_size": 128}, "vision_config": SAM2_VISION}
CODEC = {"encoder_hidden_size": 4, "quantization_dim": 512}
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
    "EdgeTamPromptEncoderConfig": {"image_size": 128},
    "EdgeTamVideoConfig": SAM2_TRACKER
    | {
        "memory_attention_rope_k_sizes": [2, 2],
        "perceiver_resampler_num_latents": 4,
        "perceiver_resampler_num_latents_2d": 4,
    },
    "EdgeTamVisionConfig": PYRAMID
    | {"backbone_config": TimmWrapperConfig(architecture="repvit_m1", model_args={"features_only": True})},
    "Emu3Config": VOCABULARY_MAP,
    # A deep, untrained backbone loses the image, and leaves tokens so alike that rounding swamps their gradients.
    "EfficientLoFTRConfig": {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 8}
    | {"stage_num_blocks": [1] * 4},
    "EsmConfig": {"pad_token_id": 1, "mask_token_id": 2},
    "EsmFold2Config": {"single_inputs_size": 323, "pairwise_hidden_size": 32, "num_loops": 0, "atom_feature_dim": None},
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
    # Rounding in one layer's attention would change the keys that a later layer's indexer picks.
    "MistralLarge4TextConfig": {"indexer_types": ["full"] + ["shared"] * 4},
    "MllamaTextConfig": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "MllamaVisionConfig": {
        "image_size": 28,
        "supported_aspect_ratios": None,
        "intermediate_layers_indices": [0],
        "vision_output_dim": 512,
    },
    "MoonshineStreamingConfig": {"num_key_value_heads": 2},
    "NeuCodecConfig": CODEC,
    "PatchTSMixerConfig": {"self_attn": True},
    "PeAudioEncoderConfig": {"dac_config": {"encoder_hidden_size": 4}},
    "PeVideoEncoderConfig": {"vision_config": {"architecture": "test_vit", "model_args": {"img_size": 32}}},
    "PI05Config": {"chunk_size": 5},
    "Qwen4ExpTextConfig": {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 256}
    | {"indexer_budget": 4, "indexer_compress_ratio": 2},
    "Phi4MultimodalAudioConfig": {"ext_pw_out_channel": 256, "depthwise_separable_out_channel": 256},
    "RecurrentGemmaConfig": {"num_hidden_layers": 3, "attention_window_size": 6},
    "Sam2VideoConfig": SAM2_TRACKER,
    "Sam3TrackerVideoConfig": {"image_size": 112},
    "Sam3ViTConfig": {"image_size": 112, "window_size": 4, "global_attn_indexes": [1]},
    "SamConfig": {"vision_config": SMALL_SAM | {"num_hidden_layers": 2}, "prompt_encoder_config": {"image_size": 64}},
    "SamHQVisionConfig": SMALL_SAM,
    "SamHQPromptEncoderConfig": {"image_size": 64},
    "Sam3TrackerPromptEncoderConfig": {"image_size": 112},
    "Sam3VisionConfig": PYRAMID,
    "Sapiens2Config": {"num_hidden_layers": 2, "num_key_value_heads_per_layer": [2, 1]},
    "Step3p7TextConfig": {"sliding_window": 6},
    "UnlimitedOcrSamVisionConfig": SMALL_SAM,
    "VitPoseBackboneConfig": {"num_experts": 1, "image_size": [64, 64]},
    "WeatherNext2Config": {"mesh_splits": 1, "attention_bandwidth": 16, "num_grid_to_mesh_edges": 96}
    | {"grid_latitudes": 6, "grid_longitudes": 8},
    "Xcodec2Config": CODEC,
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


def _video(size: int) -> Callable[[object], dict[str, Any]]:
    return lambda _: {"video": randn(2, 3, size, size), "mask": torch.ones(1, 1, size, size).tril()}


def _frames(_: object) -> dict[str, Any]:
    return {"pixel_values_videos": randn(2, 6, 3, 32, 32), "padding_mask_videos": padding_mask([6, 4], "right")}


def _protein(_: object) -> dict[str, Any]:
    """Six residues of three atoms each, and four in the second row."""
    order, zeros = torch.arange(6).repeat(2, 1), torch.zeros(2, 6, dtype=torch.long)
    owners = order.repeat_interleave(3, 1)
    return (
        dict.fromkeys(["asym_id", "sym_id", "entity_id", "mol_type"], zeros)
        | dict.fromkeys(["token_index", "residue_index", "res_type"], order)
        | dict.fromkeys(["ref_element", "ref_space_uid", "atom_to_token"], owners)
        | {"input_ids": order + 4, "token_bonds": torch.zeros(2, 6, 6, 1), "noise_level": torch.full([2], 16.0)}
        | {"ref_pos": randn(2, 18, 3), "ref_charge": randn(2, 18), "noisy_coords": randn(2, 18, 3)}
        | {"ref_atom_name_chars": torch.randint(64, (2, 18, 4))}
        | {"attention_mask": padding_mask([6, 4], "right").bool()}
        | {"atom_attention_mask": padding_mask([18, 12], "right").bool()}
    )


def _robot(text: dict[str, Any]) -> dict[str, Any]:
    """Each prompt begins with four image tokens, whose id shrinks to 206."""
    prompt = {"input_ids": text["input_ids"].index_fill(1, torch.arange(4), 206)}
    cameras = {"pixel_values": randn(2, 1, 3, 224, 224), "pixel_attention_mask": torch.ones(2, 1, dtype=torch.bool)}
    return prompt | cameras | {"attention_mask": padding_mask([13, 9], "right")}


def _weather(_: object) -> dict[str, Any]:
    """The mesh's 42 nodes make three blocks, each of which sees some of its own nodes and its neighbours'."""
    real = torch.nn.functional.pad(torch.ones(42, dtype=torch.bool), (16, 22)).unfold(0, 48, 16)[:, None]
    mask = real[..., 16:32, None] & real[..., None, :] & (torch.rand(3, 1, 16, 48) < 0.5)
    return {"hidden_states": randn(2, 42, 256), "attention_mask": mask, "conditioning": randn(2, 32)}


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
    "EdgeTamModel": lambda _: {"pixel_values": randn(2, 3, 128, 128), "input_points": 128 * torch.rand(2, 1, 3, 2)},
    "EdgeTamVideoModel": _video(128),
    "EsmFold2Model": _protein,
    "Gemma4VisionModel": _gemma4_patches,
    "GitForCausalLM": lambda text: text | {"pixel_values": randn(2, 3, 224, 224)},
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
    "LiquidCodecModel": lambda _: {"input_features": randn(2, 1923, 78)},
    "MllamaForConditionalGeneration": _mllama,
    "MusicgenForCausalLM": _codes(4),
    "MusicgenMelodyForCausalLM": _codes(4),
    "NeuCodecModel": lambda _: {"latents": randn(2, 512, 10), "audio_codes_mask": padding_mask([10, 7], "right")},
    "PeAudioVideoEncoder": lambda text: (
        _frames(text)
        | {"input_values": randn(2, 1, 9 * 1920), "padding_mask": padding_mask([9 * 1920, 6 * 1920], "right")}
    ),
    "PeVideoEncoder": _frames,
    "PI05ForConditionalGeneration": _robot,
    "Phi4MultimodalAudioModel": lambda _: {
        "hidden_states": randn(2, 64, 80),
        "mask": torch.ones(2, 64, dtype=torch.bool),
    },
    "Pix2StructForConditionalGeneration": lambda text: text | _patches(768),
    "Sam2VideoModel": _video(128),
    "Sam3TrackerVideoModel": _video(112),
    "UdopForConditionalGeneration": lambda text: (
        text | {"bbox": torch.rand(2, 13, 4).sort().values, "pixel_values": randn(2, 3, 224, 224)}
    ),
    "VoxtralRealtimeTextModel": lambda text: text | {"t_cond": randn(1, 256)},
    "WeatherNext2Model": _weather,
    "Xcodec2Model": lambda _: {"latents": randn(2, 512, 10)},
}
