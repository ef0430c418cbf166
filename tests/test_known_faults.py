"""Each script of docs/known-faults.md fails on a model that has its fault, and some pass on one that has not."""

import numpy as np
import pytest

import ovdebug as od
from ovdebug.graph.ir import Graph
from ovdebug.models.exports import find_export
from ovdebug.runners.media import as_sound
from ovdebug.sweep import made
from tests import architectures, models, staged_models
from tests.commands import ROOT, python

FOLDER = ROOT / "samples" / "faults"
# For each script, the architectures on which it fails. None is the tiny Llama.
FAULTY = dict.fromkeys(sorted(path.stem for path in FOLDER.glob("*.py")), (None,)) | {
    "longrope_in_a_batch": ("phi3",),
    "lookup_and_prefix_cache": ("bloom",),
    "npu_llm_mode": ("gpt_neox", "bloom", "gpt_bigcode", "gpt_neo", "lfm2"),
    "paged_attention": ("qwen3_5_text", "gpt_neo", "lfm2", "mpt", "zamba2"),
    "state_without_prefix_cache": ("granitemoehybrid",),
}
# What is printed where the script does not get to its comparison.
DIES = {
    ("history_after_text", None): "",
    ("turn_after_cancel", None): "token_idx < seq_len",
    ("npu_llm_mode", "gpt_neox"): "undeclared parameters",
    ("npu_llm_mode", "bloom"): "unordered_map::at",
    ("paged_attention", "zamba2"): "Broadcast",
}


def arguments(script, architecture, folder):
    model = architectures.model(architecture) if architecture else models.tiny()
    if script == "gguf_start_token":
        return [models.gguf(folder / "m.gguf", adds_start=True)]
    if script == "npu_whisper_language":
        for name in ("english", "german"):
            np.save(folder / f"{name}.npy", as_sound(staged_models.spoken(name)))
        return [od.export(models.WHISPER), folder / "english.npy", folder / "german.npy"]
    graph = Graph.read(model / "openvino_model.xml")
    if script == "draft_and_sampling":
        made.write_draft(folder / "draft", find_export(model), graph)
        return [model, folder / "draft"]
    if script in ("adapter_stays_off", "lora_alpha", "prefix_cache_and_adapters"):
        made.write_adapter(folder / "adapter", graph, 0)
        return [model, folder / "adapter" / made.ADAPTER_FILE]
    return [model]


@pytest.mark.parametrize(
    ("script", "architecture"),
    [
        pytest.param(script, one, marks=[pytest.mark.slow] * (one not in (None, *architectures.TESTED)))
        for script, own in FAULTY.items()
        for one in own
    ],
)
def test_a_known_fault_shows_in_its_script(script, architecture, tmp_path):
    done = python(FOLDER / f"{script}.py", *arguments(script, architecture, tmp_path))
    said = DIES.get((script, architecture))
    assert done.returncode != 0 and (said in done.stderr if said is not None else "wanted:" in done.stdout)
    assert ("Traceback" in done.stderr) == bool(said)
    assert f"{script}.py" in (ROOT / "docs" / "known-faults.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("script", [name for name, own in FAULTY.items() if None not in own and "lookup" not in name])
def test_the_script_of_an_architectures_fault_passes_on_a_llama(script, tiny):
    assert python(FOLDER / f"{script}.py", tiny).returncode == 0
