"""Tiny random models for the pipelines that have several stages, made once."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from ovdebug import telemetry
from ovdebug.files import file_stem, replacing
from ovdebug.models import hub
from tests import models, plants

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SPEECHES = {
    "english": ("en", "The quick brown fox jumps over the lazy dog."),
    "two sentences": ("en", "The sky is blue. The sea is deep, and the night is long."),
    "german": ("de", "Guten Abend, wir fahren morgen mit dem Zug nach Berlin."),
    "chinese": ("cmn-latn-pinyin", "ni3 hao3 wo3 men5 jin1 tian1 qu4 xue2 xiao4"),
}
WORDS = ["tell", "me", "a", "story", "about", "the", "sea", "ship", "and", "storm", "why", "is", "sky", "blue"]
# Raise it when a recipe changes.
RECIPE = 3
_QWEN_IMAGE = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]


def folder():
    return hub.cache_folder() / f"staged-{RECIPE}"


def tiny(family, variant="fp32"):
    """Return the `original` or the `fp32` export of one of the `MAKERS`."""
    if not (folder() / family).is_dir():
        models.run_under(None, f"from tests.staged_models import build; build({family!r})")
    return folder() / family / variant


def as_int8(export, target):
    import nncf
    import openvino as ov

    models.copy_of(export, target)
    for xml in (one for one in export.rglob("*.xml") if "tokenizer" not in one.name):
        model = nncf.compress_weights(ov.Core().read_model(xml), mode=nncf.CompressWeightsMode.INT8_ASYM)
        ov.save_model(model, target / xml.relative_to(export), compress_to_fp16=False)
    return target


def spoken(name):
    """Return a WAV file of 22,050 Hz. It is kept, for a Windows that has no espeak-ng."""
    voice, text = SPEECHES[name]
    if not (kept := hub.cache_folder() / "speech" / f"{file_stem(f'{voice} {text}')}.wav").is_file():
        with replacing(kept) as scratch:
            subprocess.run(["espeak-ng", "-v", voice, "-s", "140", "-w", scratch, text], check=True)
    return kept


def speech(path, name="english"):
    return shutil.copyfile(spoken(name), path)


def picture(seed=0, height=90, width=120):
    """Return smooth colours, as a photo has."""
    y, x = np.mgrid[:height, :width]
    waves = np.random.default_rng(seed).uniform(0.02, 0.15, (3, 2))
    return np.stack([127 + 120 * np.sin(a * x + b * y) for a, b in waves], axis=-1).astype(np.uint8)


def with_picture_settings(export, folder, **changes):
    """Return a copy with other settings, in each file that GenAI may read them from."""
    plants.edit_json(export, folder, "preprocessor_config.json", **changes)
    whole = json.loads((folder / "processor_config.json").read_text())
    whole.get("image_processor", {}).update(changes)
    (folder / "processor_config.json").write_text(json.dumps(whole))
    return folder


def overflowing_vae(folder):
    """Return the tiny diffusion model with values in its VAE that f16 cannot hold, and that a norm brings back."""

    def edit(model):
        [convolution] = plants.own_ops(model, "decoder.mid_block.resnets.0.conv1", "Convolution")
        plants.rewrite(plants.constants(convolution, 1)[0], lambda values: values * 2.0**18)

    return plants.edit_graph(tiny("diffusion"), folder, edit, "vae_decoder/openvino_model")


def template(image):
    """Return a chat template that takes a message as text, or as a list of images and texts."""
    parts = f"{{% for part in message['content'] %}}{{{{ part['text'] if part['type'] == 'text' else {image!r} }}}}"
    content = f"{{% if message['content'] is string %}}{{{{ message['content'] }}}}{{% else %}}{parts}"
    return models.CHAT_TEMPLATE.replace("{{ message['content'] }}", content + "{% endfor %}{% endif %}")


def save_vision_model(target, model, processor):
    models.randomised(model).save_pretrained(target / "original")
    processor.save_pretrained(target / "original")
    processor.image_processor.save_pretrained(target / "original")
    models.export_original(target / "original", target / "fp32", "image-text-to-text")


def text_settings(tokenizer):
    return models.SIZES | {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def build_llava(target):
    import transformers as hf

    tokenizer = models.make_tokenizer()
    tokenizer.chat_template = template("<image>\n")
    vision = hf.CLIPVisionConfig(
        hidden_size=32, intermediate_size=64, num_hidden_layers=3, num_attention_heads=2, image_size=28, patch_size=14
    )
    text = hf.LlamaConfig(**text_settings(tokenizer))
    config = hf.LlavaConfig(vision_config=vision, text_config=text, image_token_index=3, image_seq_length=4)
    images = hf.CLIPImageProcessor(size={"shortest_edge": 28}, crop_size={"height": 28, "width": 28})
    processor = hf.LlavaProcessor(images, tokenizer, patch_size=14, chat_template=tokenizer.chat_template)
    save_vision_model(target, hf.LlavaForConditionalGeneration(config), processor)


def build_qwen2_vl(target):
    import transformers as hf

    tokenizer = models.make_tokenizer()
    tokenizer.add_tokens([*_QWEN_IMAGE, "<|video_pad|>"], special_tokens=True)
    tokenizer.chat_template = template("".join(_QWEN_IMAGE))
    names = ("vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id")
    ids = dict(zip(names, tokenizer.convert_tokens_to_ids([*_QWEN_IMAGE, "<|video_pad|>"]), strict=True))
    rotary = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
    vision = {"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "mlp_ratio": 2, "initializer_range": 0.1}
    config = hf.Qwen2VLConfig(text_config=text_settings(tokenizer) | rotary, vision_config=vision, **ids)
    images = hf.Qwen2VLImageProcessor(min_pixels=56 * 56, max_pixels=112 * 112)
    processor = hf.Qwen2VLProcessor(
        images, tokenizer, hf.Qwen2VLVideoProcessor(), chat_template=tokenizer.chat_template
    )
    save_vision_model(target, hf.Qwen2VLForConditionalGeneration(config), processor)


def clip_tokenizer(target):
    import transformers as hf
    from tokenizers import pre_tokenizers

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [*letters, *(f"{letter}</w>" for letter in letters), "sk", "sky</w>", "<|startoftext|>", "<|endoftext|>"]
    target.mkdir(parents=True)
    (target / "vocab.json").write_text(json.dumps({word: number for number, word in enumerate(words)}))
    (target / "merges.txt").write_text("#version: 0.2\ns k\nsk y</w>\n")
    return hf.CLIPTokenizer.from_pretrained(target, model_max_length=16)


def build_diffusion(target):
    import diffusers
    import transformers as hf

    tokenizer = clip_tokenizer(target / "words")
    ids = {"vocab_size": len(tokenizer), "bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    small = {"layers_per_block": 1, "norm_num_groups": 4, "block_out_channels": (16, 16)}
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
        **small,
    )
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    vae = diffusers.AutoencoderKL(sample_size=16, mid_block_add_attention=False, **blocks, **small)
    text = hf.CLIPTextModel(hf.CLIPTextConfig(max_position_embeddings=16, **ids, **sizes))
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    scheduler = diffusers.DDIMScheduler(clip_sample=False, set_alpha_to_one=False, steps_offset=1, **betas)
    vae, text, unet = map(models.randomised, (vae, text, unet))
    pipeline = diffusers.StableDiffusionPipeline(vae, text, tokenizer, unet, scheduler, None, None, None, False)
    pipeline.save_pretrained(target / "original")
    models.export_original(target / "original", target / "fp32", "text-to-image")


def build_video(target):
    import diffusers
    import transformers as hf

    pieces = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), ("▁", -2.0), *((f"▁{word}", -1.0) for word in WORDS)]
    tokenizer = hf.T5Tokenizer(vocab=pieces, extra_ids=0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    text = hf.T5EncoderModel(hf.T5Config(vocab_size=len(pieces), **sizes))
    heads = {"num_attention_heads": 2, "attention_head_dim": 12, "cross_attention_dim": 24}
    denoiser = diffusers.LTXVideoTransformer3DModel(8, 8, num_layers=1, caption_channels=16, **heads)
    blocks = {"block_out_channels": (8,) * 4, "layers_per_block": (1,) * 5}
    blocks |= {"spatio_temporal_scaling": (True, True, True, False)}
    vae = diffusers.AutoencoderKLLTXVideo(latent_channels=8, **blocks, **{f"decoder_{k}": x for k, x in blocks.items()})
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift_terminal=0.1)
    vae, text, denoiser = map(models.randomised, (vae, text, denoiser))
    diffusers.LTXPipeline(scheduler, vae, text, tokenizer, denoiser).save_pretrained(target / "original")
    models.export_original(target / "original", target / "fp32", "text-to-video")


def build_speaker(target):
    """Build a SpeechT5 with the dropout of the real one, and its `vocoder`. It is as sure as that not to stop."""
    import transformers as hf

    tokenizer, sizes = models.make_tokenizer(), {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    sizes = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()}
    sizes |= {"speech_decoder_prenet_units": 32, "speech_decoder_postnet_units": 16, "speech_decoder_postnet_layers": 2}
    ids = {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = hf.SpeechT5Config(hidden_size=32, num_mel_bins=16, initializer_range=0.1, **sizes, **ids)
    model = models.randomised(hf.SpeechT5ForTextToSpeech(config))
    model.speech_decoder_postnet.prob_out.bias.data -= 18
    model.save_pretrained(target / "original")
    tokenizer.save_pretrained(target / "original")
    blocks = {"upsample_rates": [4], "upsample_kernel_sizes": [8], "resblock_kernel_sizes": [3]}
    blocks |= {"resblock_dilation_sizes": [[1, 3]], "upsample_initial_channel": 16}
    vocoder = hf.SpeechT5HifiGan(hf.SpeechT5HifiGanConfig(model_in_dim=16, initializer_range=0.1, **blocks))
    models.randomised(vocoder).save_pretrained(place := target / "original" / "vocoder")
    models.export_original(
        target / "original", target / "fp32", "text-to-audio-with-past", model_kwargs={"vocoder": str(place)}
    )


def omni_tokenizer():
    import transformers as hf

    names = dict(zip(("vision_bos_token", "image_token", "vision_eos_token"), _QWEN_IMAGE, strict=True))
    names |= {"video_token": "<|video_pad|>", "audio_token": "<|audio_pad|>"}
    names |= {"audio_bos_token": "<|audio_start|>", "audio_eos_token": "<|audio_end|>"}
    plain = models.make_tokenizer()
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=plain.backend_tokenizer, extra_special_tokens=names, **plain.special_tokens_map
    )
    tokenizer.add_tokens(["tts_pad", "tts_bos", "tts_eos", "system", "user", "assistant"])
    tokenizer.chat_template = template("".join(_QWEN_IMAGE))
    return tokenizer


def omni_config(tokenizer):
    import transformers as hf

    token, small = tokenizer.convert_tokens_to_ids, {"hidden_size": 32, "intermediate_size": 32}
    plain = small | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    rotary = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    mixed = plain | {"head_dim": 16, "moe_intermediate_size": 16, "num_experts": 2, "num_experts_per_tok": 2}
    mixed |= {"rope_parameters": rotary}
    media = {f"{name}_token_id": token(getattr(tokenizer, f"{name}_token")) for name in ("image", "video", "audio")}
    media |= {f"{x}_start_token_id": token(getattr(tokenizer, f"{x}_bos_token")) for x in ("vision", "audio")}
    audio = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32, "downsample_hidden_size": 8}
    vision = {"depth": 1, "num_heads": 2, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    thinker = {
        "audio_config": audio | {"d_model": 32, "output_dim": 32},
        "vision_config": small | vision | {"out_hidden_size": 32},
        "text_config": mixed | {"vocab_size": len(tokenizer), "num_hidden_layers": 2},
    }
    # The talker may say 64 codes. Its last 1,024 are special.
    special = ("eos_token", "nothink", "think_bos", "think_eos", "pad", "bos")
    talker = {f"codec_{name}_id": 70 + number for number, name in enumerate(special)} | {
        "code_predictor_config": plain | {"head_dim": 16, "vocab_size": 64, "num_code_groups": 3},
        "text_config": mixed | {"vocab_size": 1088, "shared_expert_intermediate_size": 16},
        "speaker_id": {"ethan": 76},
        **{"num_code_groups": 3, "thinker_hidden_size": 32, "accept_hidden_layer": 1, "spatial_merge_size": 2},
    }
    wave = {
        "codebook_size": 64,
        "num_quantizers": 3,
        "upsample_rates": [2],
        "upsampling_ratios": [2],
        "decoder_dim": 16,
    }
    ids = {f"{name}_token_id": token(name) for name in ("tts_pad", "tts_bos", "tts_eos", "system", "user", "assistant")}
    parts = {"thinker_config": thinker | media, "talker_config": talker | media, "code2wav_config": plain | wave}
    return hf.Qwen3OmniMoeConfig(**parts, **ids, im_start_token_id=1, im_end_token_id=2, initializer_range=0.1)


def build_omni(target):
    import torch
    import transformers as hf

    model = hf.Qwen3OmniMoeForConditionalGeneration(omni_config(tokenizer := omni_tokenizer()))
    # transformers leaves the talker's experts uninitialised. Larger kernels would clip the sound.
    for name, values in model.named_parameters():
        if values.ndim > 1:
            size = values.shape[-1] if ".experts." in name else values[0].numel()
            torch.nn.init.normal_(values, std=size**-0.5 / (2 if name.startswith("code2wav.decoder") else 1))
    images = hf.Qwen2VLImageProcessor(min_pixels=64 * 64, max_pixels=128 * 128, patch_size=16)
    others = hf.Qwen2VLVideoProcessor(patch_size=16), hf.WhisperFeatureExtractor(feature_size=128), tokenizer
    save_vision_model(target, model, hf.Qwen3OmniMoeProcessor(images, *others, chat_template=tokenizer.chat_template))


def word_tokenizer(lowercase=True):
    from transformers import BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    return BertTokenizer({word: number for number, word in enumerate(words)}, do_lower_case=lowercase)


def build_bert(target):
    """Build a BERT of 64 positions that embeds, or else one that ranks."""
    import transformers as hf
    from optimum.exporters.openvino import main_export
    from optimum.intel import OVConfig

    tokenizer, embeds = word_tokenizer(), target.name == "embed"
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = hf.BertConfig(
        vocab_size=len(tokenizer), max_position_embeddings=64, initializer_range=0.08, num_labels=1, **sizes
    )
    (hf.BertModel if embeds else hf.BertForSequenceClassification)(config).save_pretrained(target / "original")
    tokenizer.save_pretrained(target / "original")
    options = {"library_name": "transformers", "convert_tokenizer": True, "ov_config": OVConfig(dtype="fp32")}
    main_export(
        str(target / "original"),
        target / "fp32",
        task="feature-extraction" if embeds else "text-classification",
        **options,
    )


MAKERS = {"llava": build_llava, "qwen2_vl": build_qwen2_vl, "diffusion": build_diffusion, "video": build_video}
MAKERS |= {"embed": build_bert, "rank": build_bert, "speaker": build_speaker, "omni": build_omni}
# Only slow tests need these, so they are not built with the others.
_ON_DEMAND = ("omni",)


def build(wanted=None):
    import torch

    telemetry.opt_out()
    folder().mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".partial-", dir=folder().parent))
    try:
        families = [one for one in MAKERS if one == wanted or one not in _ON_DEMAND]
        for family in (one for one in families if not (folder() / one).is_dir()):
            torch.manual_seed(0)
            MAKERS[family](scratch / family)
            (scratch / family).rename(folder() / family)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
