"""Tiny random models of the causal architectures that both transformers and optimum-intel know, made once."""

import copy
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from ovdebug import telemetry
from ovdebug.models import hub
from tests import models

# Raise it when a recipe changes.
RECIPE = 3
# Longer than every window, and than the original context of llama and phi3.
PROMPT = "Why is the sky blue? Tell me a story about the sea, the ship and the storm, then count from one to ten."
PLANTED_EXPERT = 2


@dataclass(frozen=True)
class Architecture:
    """`planted` is part of the name of a weight in block 1. `transformers` exports it, where ours may not."""

    config: dict = field(hash=False)
    planted: str
    transformers: str | None = None


_SIZES = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
_DENSE = _SIZES | {"intermediate_size": 128, "max_position_embeddings": 512}
_GROUPED = _DENSE | {"num_key_value_heads": 2}
_HEADS = _GROUPED | {"head_dim": 16}
_WINDOW = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"] * 2}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED = _ROUTED | {"shared_expert_intermediate_size": 64}
_GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.1] * 8, "long_factor": [1.0 + i for i in range(8)]}
_SHORT = {"original_max_position_embeddings": 32}
_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 16}
_MAMBA2 |= {"layer_types": ["mamba", "mamba", "attention", "mamba"], "shared_intermediate_size": 64}
_DELTA = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
_DELTA |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}
_CONV = {"layer_types": ["conv", "conv", "full_attention", "conv"]}
_ZAMBA = {"layers_block_type": ["mamba", "mamba", "hybrid", "mamba"], "mamba_d_state": 16, "chunk_size": 16}
_NEO = {"num_layers": 4, "num_heads": 4, "attention_types": [[["global", "local"], 2]], "window_size": 16}

ARCHITECTURES = {
    "afmoe": Architecture(_HEADS | _WINDOW | _ROUTED | {"num_dense_layers": 1}, "shared_experts.up_proj"),
    "arcee": Architecture(_HEADS, "mlp.up_proj"),
    "biogpt": Architecture(_DENSE, "fc2"),
    "bloom": Architecture(_SIZES, "dense_h_to_4h"),
    "codegen": Architecture(_SIZES | {"rotary_dim": 8, "n_positions": 512}, "attn.out_proj"),
    "cohere": Architecture(_GROUPED | {"logit_scale": 1.0}, "mlp.gate_proj"),
    "cohere2": Architecture(_GROUPED | _WINDOW | {"logit_scale": 1.0}, "self_attn.v_proj"),
    "exaone4": Architecture(_HEADS | _WINDOW, "self_attn.k_norm", "4.57.6"),
    "falcon": Architecture(_SIZES | {"new_decoder_architecture": True, "num_kv_heads": 2}, "ln_mlp"),
    "gemma": Architecture(_HEADS, "mlp.down_proj", "5.0.0"),
    "gemma2": Architecture(_HEADS | _WINDOW | {"query_pre_attn_scalar": 24}, "pre_feedforward_layernorm"),
    "gemma3_text": Architecture(_HEADS | _WINDOW | {"query_pre_attn_scalar": 24}, "self_attn.v_proj"),
    "glm": Architecture(_HEADS, "mlp.gate_up_proj", "5.0.0"),
    "glm4": Architecture(_HEADS, "post_mlp_layernorm"),
    "gpt2": Architecture(_SIZES, "attn.c_proj"),
    "gpt_bigcode": Architecture(_SIZES, "mlp.c_fc"),
    "gpt_neo": Architecture(_NEO | {"hidden_size": 64}, "attention.q_proj"),
    "gpt_neox": Architecture(_DENSE, "post_attention_layernorm"),
    "gpt_oss": Architecture(_HEADS | _WINDOW | _EXPERTS | {"max_position_embeddings": 131072}, "experts.down_proj"),
    "gptj": Architecture(_SIZES | {"rotary_dim": 8}, "mlp.fc_in"),
    "granite": Architecture(_GROUPED | _GRANITE, "self_attn.q_proj"),
    "granitemoe": Architecture(_GROUPED | _GRANITE | _EXPERTS, "experts.down_proj"),
    "granitemoehybrid": Architecture(_GROUPED | _GRANITE | _EXPERTS | _MAMBA2, "mamba.conv1d"),
    "hunyuan_v1_dense": Architecture(_HEADS, "query_layernorm"),
    "lfm2": Architecture(_GROUPED | _CONV | {"block_auto_adjust_ff_dim": False}, "conv.conv", "5.4.0"),
    "lfm2_moe": Architecture(_GROUPED | _CONV | _ROUTED | {"num_dense_layers": 1}, "feed_forward.gate.", "5.4.0"),
    "llama": Architecture(_GROUPED | {"rope_scaling": _LLAMA3 | _SHORT}, "mlp.up_proj"),
    "mamba": Architecture({"hidden_size": 64, "num_hidden_layers": 4}, "mixer.conv1d", "5.3.0"),
    "mistral": Architecture(_GROUPED | {"sliding_window": 16}, "self_attn.o_proj"),
    "mixtral": Architecture(_GROUPED | _EXPERTS, "experts.gate_up_proj"),
    "mpt": Architecture(_SIZES, "ffn.up_proj"),
    "olmo": Architecture(_GROUPED, "self_attn.k_proj"),
    "olmo2": Architecture(_GROUPED, "self_attn.q_norm"),
    "opt": Architecture(_SIZES | {"ffn_dim": 128, "word_embed_proj_dim": 64, "max_position_embeddings": 512}, "fc1"),
    "persimmon": Architecture(_DENSE, "mlp.dense_4h_to_h"),
    "phi": Architecture(_DENSE, "mlp.fc1"),
    "phi3": Architecture(_GROUPED | _SHORT | {"rope_scaling": _LONGROPE}, "self_attn.qkv_proj"),
    "qwen2": Architecture(_GROUPED, "self_attn.k_proj"),
    "qwen2_moe": Architecture(_GROUPED | _SHARED, "shared_expert_gate"),
    "qwen3": Architecture(_HEADS, "self_attn.q_norm"),
    "qwen3_5_moe_text": Architecture(_HEADS | _DELTA | _SHARED, "experts.down_proj"),
    "qwen3_5_text": Architecture(_HEADS | _DELTA, "linear_attn.conv1d"),
    "qwen3_moe": Architecture(_HEADS | _ROUTED | {"norm_topk_prob": True}, "experts.down_proj"),
    "qwen3_next": Architecture(_HEADS | _DELTA | _SHARED, "linear_attn.conv1d", "4.57.6"),
    "smollm3": Architecture(_GROUPED, "post_attention_layernorm"),
    "stablelm": Architecture(_GROUPED, "mlp.down_proj"),
    "starcoder2": Architecture(_GROUPED | {"sliding_window": 16}, "mlp.c_proj"),
    "xglm": Architecture(_SIZES | {"ffn_dim": 128}, "self_attn.out_proj"),
    "zamba2": Architecture(_DENSE | _ZAMBA, "mamba.in_proj", "4.57.6"),
}
# Those that the tests use. The benchmark has them all.
TESTED = ("gpt_neox", "qwen3_moe", "granitemoehybrid", "qwen3_5_text")


def folder_of(name):
    return hub.cache_folder() / f"architectures-{RECIPE}" / name


def model(name, variant="fp32"):
    """Return the `original`, its `fp32` or `int8` export, or `planted`: an original with one weight divided by 1.5."""
    prepare([name])
    return folder_of(name) / variant


def planted_module(name):
    return (model(name, "planted") / "module.txt").read_text()


def prepare(names):
    """Build what is missing, with one process for each version of transformers."""
    missing = [name for name in names if not folder_of(name).is_dir()]
    for version in dict.fromkeys(ARCHITECTURES[name].transformers for name in missing):
        own = [name for name in missing if ARCHITECTURES[name].transformers == version]
        models.run_under(version, f"from tests.architectures import build_all; build_all({own})")


def random_model(name, tokens):
    """Return a model in which attention, every block and every norm affect the logits."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    ids = {"vocab_size": tokens, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(name, **ids, **copy.deepcopy(ARCHITECTURES[name].config))
    made = AutoModelForCausalLM.from_config(config)
    for path, weight in made.named_parameters():
        if weight.ndim == 1 or path.endswith("A_log"):
            weight.data += 0.1 * torch.randn_like(weight)
        else:
            weight.data.normal_(std=0.4 if weight.shape[1] == 1 else 0.12)  # A depthwise filter has few taps.
    return made


def build(name, folder, tokenizer):
    made = random_model(name, len(tokenizer))
    for variant in ("original", "planted"):
        if variant == "planted":
            wanted = ARCHITECTURES[name].planted
            path, weight = next(one for one in made.named_parameters() if ".1." in one[0] and wanted in one[0])
            # Of a stack of experts, only one is changed.
            (weight.data[PLANTED_EXPERT] if weight.ndim == 3 and weight.shape[1] > 1 else weight.data).div_(1.5)
        made.save_pretrained(folder / variant)
        tokenizer.save_pretrained(folder / variant)
    (folder / "planted" / "module.txt").write_text(path.rpartition(".")[0])
    models.export_original(folder / "original", folder / "fp32")
    models.compress(folder / "fp32", folder / "int8", "int8_asym")


def build_all(names):
    telemetry.opt_out()
    tokenizer = models.make_tokenizer()
    for name in names:
        folder_of(name).parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".partial-", dir=folder_of(name).parent))
        try:
            build(name, scratch, tokenizer)
            scratch.rename(folder_of(name))
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
