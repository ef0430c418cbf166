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
RECIPE = 2
_QWEN_IMAGE = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]


def folder():
    return hub.cache_folder() / f"staged-{RECIPE}"


def tiny(family, variant="fp32"):
    """Return the `source` or the `fp32` export of `llava`, `qwen2_vl`, `diffusion`, `embed` or `rank`."""
    if not folder().is_dir():
        models.run_under(None, "from tests.staged_models import build; build()")
    return folder() / family / variant


def as_int8(export, target):
    import nncf
    import openvino as ov

    models.copy_of(export, target)
    for xml in export.rglob("*model.xml"):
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
    models.randomised(model).save_pretrained(target / "source")
    processor.save_pretrained(target / "source")
    processor.image_processor.save_pretrained(target / "source")
    models.export_source(target / "source", target / "fp32", "image-text-to-text")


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
    pipeline.save_pretrained(target / "source")
    models.export_source(target / "source", target / "fp32", "text-to-image")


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
    (hf.BertModel if embeds else hf.BertForSequenceClassification)(config).save_pretrained(target / "source")
    tokenizer.save_pretrained(target / "source")
    options = {"library_name": "transformers", "convert_tokenizer": True, "ov_config": OVConfig(dtype="fp32")}
    main_export(
        str(target / "source"),
        target / "fp32",
        task="feature-extraction" if embeds else "text-classification",
        **options,
    )


def build():
    import torch

    telemetry.opt_out()
    folder().parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".partial-", dir=folder().parent))
    try:
        makers = {"llava": build_llava, "qwen2_vl": build_qwen2_vl, "diffusion": build_diffusion}
        for family, make in (makers | {"embed": build_bert, "rank": build_bert}).items():
            torch.manual_seed(0)
            make(scratch / family)
        scratch.rename(folder())
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
