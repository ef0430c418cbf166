"""A file of a model that is cut short, or that is a Git LFS pointer, is named by whatever reads the model."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import openvino_genai as genai
import pytest

import ovdebug as od
from ovdebug.graph.ir import Graph
from tests import models, staged_models
from tests.commands import assert_refused, ovdebug
from tests.models import PROMPT

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 123456\n"
DAMAGES = {
    "a byte short": (lambda content: content[:-1], "cut short"),
    "empty": (lambda content: b"", "has 0 bytes"),
    "pointer": (lambda content: POINTER, "git lfs pull"),
}


def damaged(export, folder, name, damage):
    path = models.copy_of(export, folder) / name
    path.write_bytes(DAMAGES[damage][0](path.read_bytes()))
    return path


def open_and_close(pipeline, folder, **options):
    with od.open_pipeline(pipeline, folder, **options):
        pass


def assert_named(read, path, damage):
    with pytest.raises(od.OvdebugError) as refusal:
        read()
    assert str(refusal.value).startswith(f"Cannot read {path}: ")
    assert DAMAGES[damage][1] in str(refusal.value)


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", ["openvino_model.bin", "openvino_tokenizer.bin", "openvino_detokenizer.bin"])
def test_each_reader_of_a_language_model_names_the_file(name, damage, tiny, tmp_path):
    path = damaged(tiny, tmp_path / "m", name, damage)
    assert_named(lambda: Graph.read(path.with_suffix(".xml")), path, damage)
    assert_named(lambda: od.Stepper(path.parent).start(PROMPT), path, damage)
    assert_named(lambda: open_and_close(genai.LLMPipeline, path.parent), path, damage)
    assert_named(lambda: open_and_close(genai.LLMPipeline, path.parent, portable=True), path, damage)


@pytest.mark.parametrize(
    ("family", "pipeline", "name"),
    [
        ("llava", genai.VLMPipeline, "openvino_vision_embeddings_model.bin"),
        ("diffusion", genai.Text2ImagePipeline, "unet/openvino_model.bin"),
        ("diffusion", genai.Text2ImagePipeline, "tokenizer/openvino_tokenizer.bin"),
    ],
)
def test_a_pipeline_of_several_models_names_the_file(family, pipeline, name, tmp_path):
    path = damaged(staged_models.tiny(family), tmp_path / "m", name, "a byte short")
    assert_named(lambda: open_and_close(pipeline, tmp_path / "m"), path, "a byte short")


@pytest.mark.parametrize("name", ["openvino_model.bin", "openvino_tokenizer.bin"])
def test_diagnose_refuses_a_damaged_model_or_reference_and_blames_nothing(name, tiny, tmp_path):
    path = damaged(tiny, tmp_path / "m", name, "pointer")
    assert_named(lambda: od.diagnose(path.parent, prompt=PROMPT), path, "pointer")
    assert_named(lambda: od.diagnose(tiny, prompt=PROMPT, reference=path.parent), path, "pointer")


def test_a_command_needs_only_the_files_that_it_reads(tiny, tmp_path):
    weights = damaged(tiny, tmp_path / "a", "openvino_model.bin", "pointer")
    tokenizer = damaged(tiny, tmp_path / "b", "openvino_tokenizer.bin", "pointer")
    assert ovdebug("tokens", weights.parent, "Hi").returncode == ovdebug("layers", tokenizer.parent).returncode == 0
    assert_refused(ovdebug("layers", weights.parent), weights, "Git LFS")


def test_a_pointer_is_not_taken_for_the_few_weights_of_a_small_model(tmp_path):
    x = ops.parameter([2], np.float32, name="x")
    ov.save_model(ov.Model([ops.add(x, np.float32([1, 2]))], [x]), tmp_path / "m.xml", compress_to_fp16=False)
    (tmp_path / "m.bin").write_bytes(POINTER)
    assert_named(lambda: od.infer(tmp_path / "m.xml", {"x": np.zeros(2, np.float32)}), tmp_path / "m.bin", "pointer")
    (tmp_path / "m.bin").unlink()
    with pytest.raises(od.OvdebugError, match=r"m\.bin is missing"):
        od.weights(tmp_path / "m.xml")


def test_a_model_without_weights_needs_no_bin(tmp_path):
    x = ops.parameter([2], np.float32, name="x")
    ov.save_model(ov.Model([ops.relu(x)], [x]), tmp_path / "m.xml")
    (tmp_path / "m.bin").unlink()
    [result] = od.infer(tmp_path / "m.xml", {"x": np.float32([-1, 2])}).values()
    assert result.tolist() == [0, 2]


@pytest.mark.parametrize("name", ["m.xml", "m.gguf"])
def test_a_model_that_is_itself_a_pointer_is_told_as_one(name, tmp_path):
    (tmp_path / name).write_bytes(POINTER)
    assert_named(lambda: od.Stepper(tmp_path / name), tmp_path / name, "pointer")
