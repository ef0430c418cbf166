"""Models for tests and benchmarks, made once and kept outside the checkout. One that cannot be made is a failure."""

import json
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ovdebug import telemetry
from ovdebug.models import exporters, hub
from tests.commands import ROOT, python

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"
WHISPER = "openai/whisper-tiny"
RESNET = "microsoft/resnet-50"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"

PROMPT = "Why is the sky blue?"
# Many CPUs infer in bf16 unless told. A test that compares with an f32 oracle asks for f32.
F32 = {"INFERENCE_PRECISION_HINT": "f32"}
F32_FLAG = "--property=INFERENCE_PRECISION_HINT=f32"

# Raise it when a tiny model's recipe changes.
RECIPE = 4
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message['role'] }}\n{{ message['content'] }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
CORPUS = [
    "Why is the sky blue? The air scatters blue light more than red light.",
    "user assistant system: tell me a story about the sea, the ship and the storm.",
    "What is the capital of France? Count from one to ten, then name three colours.",
]
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.12,
    "tie_word_embeddings": False,
}
FAMILIES = {
    "llama": {},
    "qwen3": {"head_dim": 16},
    "gemma3_text": {
        "head_dim": 16,
        "query_pre_attn_scalar": 16,
        "sliding_window": 16,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "final_logit_softcapping": 30.0,
    },
    "phi3": {"original_max_position_embeddings": 512},
}


def precision(bits):
    """Return the keywords for a run in 32 bits, or in 16: real bf16 where the CPU has it, and else emulated."""
    import openvino as ov

    if bits == 32:
        return F32
    has_bf16 = "BF16" in ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return {"INFERENCE_PRECISION_HINT": "bf16"} if has_bf16 else {"emulate": "bf16"}


def as_flags(keywords):
    return [
        f"--emulate={value}" if key == "emulate" else f"--property={key}={value}" for key, value in keywords.items()
    ]


def tiny_folder():
    return hub.cache_folder() / f"tiny-{RECIPE}"


def tiny(family="llama", variant="fp32"):
    """Return a random-weight model: its `original` for transformers, or its `fp32`, `int8` or `int4` export."""
    if not tiny_folder().is_dir():
        built = python("-c", "from tests.models import build_tiny; build_tiny()", cwd=ROOT, timeout=1200)
        assert built.returncode == 0, built.stderr[-3000:]
    return tiny_folder() / family / variant


def copy_of(export, folder):
    """Copy an export so that it can be edited."""
    return Path(shutil.copytree(export, folder))


def make_tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = ["<|pad|>", "<|start|>", "<|end|>", "<image>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(
        CORPUS, trainers.BpeTrainer(vocab_size=352, special_tokens=special, initial_alphabet=alphabet)
    )
    names = {"pad_token": special[0], "bos_token": special[1], "eos_token": special[2]}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHAT_TEMPLATE, **names)


def randomised(model):
    """Move norms and biases off their neutral start, where a fault in them could not show."""
    import torch

    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    return model


def export_original(original, target, task="text-generation-with-past", dtype="fp32", **options):
    from optimum.exporters.openvino import main_export
    from optimum.intel import OVConfig

    main_export(str(original), target, task=task, convert_tokenizer=True, ov_config=OVConfig(dtype=dtype), **options)
    return target


def transformers_folder(version):
    if not exporters.folder_of(version).is_dir():
        subprocess.run([*exporters.install_command(version), "--quiet"], check=True)
    return exporters.folder_of(version)


def run_under(version, code):
    """Run Python code with a version of transformers from the cache, or with None the installed one."""
    if version:
        transformers_folder(version)
    done = exporters.run_with(version, f"import sys; sys.path.append({str(ROOT)!r}); {code}")
    assert done.returncode == 0, done.stderr[-3000:]


def compress(export, target, mode="int8_asym", **options):
    import nncf
    import openvino as ov

    copy_of(export, target)
    model = nncf.compress_weights(
        ov.Core().read_model(export / "openvino_model.xml"), mode=nncf.CompressWeightsMode(mode), **options
    )
    ov.save_model(model, target / "openvino_model.xml", compress_to_fp16=False)
    return target


def build_language_model(folder, family, tokenizer):
    from transformers import AutoConfig, AutoModelForCausalLM

    ids = {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(family, **SIZES, **ids, **FAMILIES[family])
    randomised(AutoModelForCausalLM.from_config(config)).save_pretrained(folder / "original")
    tokenizer.save_pretrained(folder / "original")
    export_original(folder / "original", folder / "fp32")
    compress(folder / "fp32", folder / "int8", "int8_asym")
    compress(folder / "fp32", folder / "int4", "int4_asym", group_size=32)


def build_llava(folder, tokenizer):
    import transformers as hf

    text = hf.LlamaConfig(**SIZES, vocab_size=len(tokenizer), pad_token_id=0, bos_token_id=1, eos_token_id=2)
    vision = hf.CLIPVisionConfig(
        hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2, image_size=28, patch_size=14
    )
    config = hf.LlavaConfig(vision_config=vision, text_config=text, image_token_index=3, image_seq_length=4)
    hf.LlavaForConditionalGeneration(config).save_pretrained(folder / "original")
    images = hf.CLIPImageProcessor(size={"shortest_edge": 28}, crop_size={"height": 28, "width": 28})
    hf.LlavaProcessor(images, tokenizer, patch_size=14, chat_template=CHAT_TEMPLATE).save_pretrained(
        folder / "original"
    )
    images.save_pretrained(folder / "original")
    export_original(folder / "original", folder / "fp32", "image-text-to-text")


def with_sharp_attention(folder):
    """Return an original whose attention feels a position, and whose weights fit f16; and its stock fp16 export."""
    import numpy as np

    from tests import plants

    def sharpen(weights):
        for name, values in weights.items():
            weights[name] = (values * (8 if "q_proj" in name else 1)).astype(np.float16).astype(np.float32)

    original = plants.edit_checkpoint(tiny(variant="original"), folder / "original", sharpen)
    original = plants.edit_json(original, folder / "long", "config.json", max_position_embeddings=4096)
    return original, export_original(original, folder / "fp16", dtype="fp16")


def lora(path, original, size=0.3, seed=0):
    """Write a random adapter of rank 4 for every k_proj and v_proj of a Llama."""
    import numpy as np
    from safetensors.numpy import save_file

    config, random = json.loads((original / "config.json").read_text()), np.random.default_rng(seed)
    width = config["hidden_size"]
    shapes = {"A": (4, width), "B": (width // config["num_attention_heads"] * config["num_key_value_heads"], 4)}
    weights = {
        f"base_model.model.model.layers.{block}.self_attn.{name}.lora_{half}.weight": random.normal(0, size, shape)
        for block in range(config["num_hidden_layers"])
        for name in ("k_proj", "v_proj")
        for half, shape in shapes.items()
    }
    save_file({name: values.astype(np.float32) for name, values in weights.items()}, path)
    return path


def gguf(path, tensors_a_part=0, kind="F16", adds_start=False, family="smollm", more=()):
    """Write the tiny Llama as a GGUF file, or as several beside that path. `more` are further tensors by name."""
    import gguf
    import numpy as np
    from safetensors.numpy import load_file

    original, writer = tiny(variant="original"), gguf.GGUFWriter(path, "llama", split_max_tensors=tensors_a_part)
    words = json.loads((original / "tokenizer.json").read_text(encoding="utf-8"))["model"]
    writer.add_block_count(SIZES["num_hidden_layers"])
    writer.add_context_length(SIZES["max_position_embeddings"])
    writer.add_embedding_length(SIZES["hidden_size"])
    writer.add_feed_forward_length(SIZES["intermediate_size"])
    writer.add_head_count(SIZES["num_attention_heads"])
    writer.add_head_count_kv(SIZES["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(family)
    writer.add_token_list(sorted(words["vocab"], key=words["vocab"].get))
    writer.add_token_types([3 if number < 4 else 1 for number in range(len(words["vocab"]))])
    writer.add_token_merges([" ".join(pair) for pair in words["merges"]])
    writer.add_pad_token_id(0)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(adds_start)
    writer.add_chat_template(CHAT_TEMPLATE)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, SIZES["num_hidden_layers"])
    for name, values in load_file(original / "model.safetensors").items():
        if heads := {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}.get(name.split(".")[-2]):
            values = values.reshape(SIZES[heads], 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        stored = gguf.GGMLQuantizationType[kind if values.ndim > 1 else "F32"]
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(values, stored), raw_dtype=stored)
    for name, values in dict(more).items():
        writer.add_tensor(name, np.float32(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def build_tiny():
    import torch

    telemetry.opt_out()
    tiny_folder().parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".partial-", dir=tiny_folder().parent))
    torch.manual_seed(0)
    tokenizer = make_tokenizer()
    for family in FAMILIES:
        build_language_model(scratch / family, family, tokenizer)
    build_llava(scratch / "llava", tokenizer)
    scratch.rename(tiny_folder())


if __name__ == "__main__":
    from tests import architectures, staged_models

    print("Preparing the models for the tests, which takes minutes the first time.", flush=True)
    real = [(SMOLLM, "int4"), (SMOLLM, "int8"), (SMOLLM,), (DISTILGPT2,), (WHISPER,), (MINILM,), (RESNET,)]
    real.append((staged_models.RERANKER,))
    with ThreadPoolExecutor(2) as pool:
        made = [pool.submit(tiny), pool.submit(architectures.prepare, [*architectures.TESTED, "lfm2"])]
        made += [
            pool.submit(staged_models.tiny, "llava"),
            *(pool.submit(staged_models.spoken, x) for x in staged_models.SPEECHES),
        ]
        for job in [*made, *(pool.submit(hub.export, *model) for model in real)]:
            job.result()
