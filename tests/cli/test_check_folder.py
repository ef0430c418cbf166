"""`run --check FOLDER` taps the names that the folder holds. Each folder has one wrong file, which must be found."""

import numpy as np
import pytest
from PIL import Image

import ovdebug as od
from ovdebug.files import file_stem
from tests import models, staged_models
from tests.commands import ovdebug
from tests.models import F32_FLAG, PROMPT

ASKED = "-p", PROMPT, "-n", 2
# At different steps, under a name that a file cannot have, and under one that `**` leaves out.
HELD = [(0, "model.layers.0"), (0, "kv.1.key"), (1, "model.layers.1.mlp.down_proj:input"), (1, "model.layers.2.mlp")]


def check(*arguments):
    result = ovdebug("run", *arguments)
    assert result.returncode in (0, 1), result.stderr
    return result.returncode, result.stdout


@pytest.fixture
def folder(tiny_reference, tmp_path):
    for step, name in [*HELD, (0, "logits"), (1, "logits")]:
        od.save(tmp_path / "files" / f"step{step}" / f"{file_stem(name)}.npy", tiny_reference[step, name])
    return tmp_path / "files"


@pytest.mark.parametrize("how", ["stepper", "--stop-on-nan", "--transformers"])
def test_every_file_is_compared_at_whichever_step_it_is(how, tiny, folder):
    step, name = HELD[2]
    path = folder / f"step{step}" / f"{file_stem(name)}.npy"
    np.save(path, 2 * np.load(path))
    exact = [tiny, F32_FLAG, "--property=KV_CACHE_PRECISION=f32"]
    run = {"stepper": exact, "--stop-on-nan": [*exact, how], "--transformers": [models.tiny(variant="original"), how]}

    status, said = check(*run[how], *ASKED, "--check", folder, "--atol", 1e-3)

    assert status == 1
    assert f"step {step} {name}: MISMATCH" in said
    assert f"1 of {len(HELD) + 2} tensors differ" in said
    assert "No partner" not in said


def test_a_layer_that_is_held_at_one_step_passes_unless_a_tap_asks_for_it(tiny, folder):
    run = tiny, F32_FLAG, "--property=KV_CACHE_PRECISION=f32", *ASKED, "--check", folder, "--atol", 1e-3
    status, said = check(*run)
    assert status == 0
    assert f"match: 0 of {len(HELD) + 2} tensors differ" in said
    status, said = check(*run, *(f"--tap={name}" for _, name in HELD))
    assert status == 1
    assert "No partner, only in actual" in said


def test_a_file_is_found_through_the_name_map_and_one_of_no_layer_is_a_gap(tiny, folder):
    (folder / "step1" / "model.layers.2.mlp.npy").rename(folder / "step1" / "ffn.npy")
    run = tiny, F32_FLAG, "--property=KV_CACHE_PRECISION=f32", *ASKED, "--check", folder, "--atol", 1e-3
    assert check(*run, "--map", "model.layers.2.mlp=ffn")[0] == 0
    status, said = check(*run)
    assert status == 1
    assert "No partner, only in expected: ffn" in said


def test_a_pipeline_of_several_models_is_tapped_from_a_folder(tmp_path):
    Image.fromarray(staged_models.picture()).save(tmp_path / "a.png")
    run = staged_models.tiny("llava"), *ASKED, "--image", tmp_path / "a.png", F32_FLAG
    name, saved = "language_model/model.language_model.layers.1.mlp", tmp_path / "saved"
    assert ovdebug("run", *run, "--tap", name, "--save", saved).returncode == 0
    np.save(path := saved / "step0001" / f"{file_stem(name)}.npy", 2 * np.load(path))

    status, said = check(*run, "--check", saved)

    assert status == 1
    assert f"step 1 {name}: MISMATCH" in said
    assert "MISMATCH: 1 of " in said
    assert "No partner" not in said
