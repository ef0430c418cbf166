"""A case that someone else wrote is data, and a case of any format version opens."""

import json
import shutil

import pytest

import ovdebug as od
from ovdebug.cases.folder import read_case
from ovdebug.cases.keywords import IgnoredKeyword
from ovdebug.cases.screening import screen
from tests import models
from tests.commands import ROOT

SAMPLE = ROOT / "tests" / "data" / "case-v1"


@pytest.fixture
def case(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "case")


def edit(case, number, change):
    path = case / "entries" / f"{number:05d}.json"
    entry = json.loads(path.read_text())
    change(entry)
    path.write_text(json.dumps(entry))


def test_a_case_of_format_1_opens_whole_and_replays(tiny):
    [pipeline], refused = screen(read_case(SAMPLE), tiny)
    assert [call.method for call in pipeline.calls] == ["start_chat", "generate", "finish_chat", "generate", "generate"]
    assert (refused, pipeline.omitted, pipeline.numbers) == ([], [], [0, 1, 2])
    assert pipeline.setup.properties["scheduler_config"].fields == {"max_num_batched_tokens": 64}
    assert pipeline.calls[3].arguments["inputs"].messages == [{"role": "user", "content": "Why?"}]
    assert pipeline.calls[4].arguments["inputs"].tolist() == [[5, 6, 7]]
    assert pipeline.calls[4].arguments["generation_config"].fields["stop_token_ids"] == {2}
    result = od.diagnose(SAMPLE, moved_model=tiny, device="CPU", max_new_tokens=2)
    assert (result.healthy, result.calls_checked) == (True, 3)


def test_a_case_of_format_2_opens_whole_and_replays(tiny):
    sample = SAMPLE.with_name("case-v2")
    [pipeline], refused = screen(read_case(sample), tiny)
    assert (refused, pipeline.omitted, pipeline.lost, pipeline.numbers) == ([], [], [], [0, 1])
    assert pipeline.setup.properties["generation_config"].fields == {"max_new_tokens": 3}
    assert pipeline.ignored == [IgnoredKeyword(0, "seed", "rng_seed", "app.py:10")]
    assert pipeline.calls[1].arguments["clock"].startswith("2026-")
    assert pipeline.calls[2].arguments["streamer"].fields["reply"] == pipeline.captured[1].result
    assert od.diagnose(sample, moved_model=tiny, device="CPU", max_new_tokens=2).calls_checked == 2


def test_it_loads_no_library_and_writes_nothing_outside_the_scratch_folder(case, tmp_path, monkeypatch):
    gguf = models.gguf(tmp_path / "model.gguf")
    asked = {
        "extensions": ["libnothing.so"],
        "enable_save_ov_model": True,
        "CACHE_DIR": str(tmp_path / "cache"),
        "BLOB_PATH": str(tmp_path / "blob"),
        "DEVICE_PROPERTIES": {"CPU": {"CACHE_DIR": "relative", "CONFIG_FILE": "../kernels.xml"}},
    }
    edit(case, 0, lambda entry: entry["arguments"].update(model=str(gguf), properties=asked))
    edit(case, 1, lambda entry: entry.update(method="__reduce__"))
    edit(case, 2, lambda entry: entry["arguments"].update(adapters={"$": "Native", "type": "os.system", "fields": {}}))
    monkeypatch.chdir(tmp_path)
    before = sorted(tmp_path.rglob("*"))

    note = " ".join(od.diagnose(case, call=0, max_new_tokens=2).unchecked)

    assert sorted(tmp_path.rglob("*")) == before
    for name in ("extensions", "enable_save_ov_model", "BLOB_PATH", "CONFIG_FILE", "__reduce__", "os.system"):
        assert name in note


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "owner/name"}, "not on this machine"),
        ({"model": r"\\host\share\model"}, "not on this machine"),
        ({"device": "./libplugin.so"}, "no device"),
        ({"kind": "Tokenizer"}, "no call to diagnose"),
        ({"properties": []}, "00000.json"),
        ({"properties": {"x": {"$": "ovdebug.experiments.lab:Lab"}}}, "00000.json"),
    ],
)
@pytest.mark.slow
def test_a_setup_that_cannot_be_trusted_is_refused(case, tiny, change, message):
    edit(case, 0, lambda entry: entry["arguments"].update({"model": str(tiny)} | change))
    with pytest.raises(od.OvdebugError, match=message):
        od.diagnose(case)


def test_a_compiled_model_that_came_with_the_case_is_not_read(case, tiny):
    edit(case, 0, lambda entry: entry["arguments"]["properties"].update(CACHE_DIR=str(case / "blobs")))
    [pipeline], _ = screen(read_case(case), tiny)
    assert (pipeline.omitted, "CACHE_DIR" in pipeline.setup.properties) == (["the property CACHE_DIR"], False)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("entries/00005.json", None, "00005.json"),
        ("entries/00005.safetensors", None, "00005.safetensors"),
        ("entries/00005.safetensors", "cut", "00005"),
        ("entries/00002.json", '{"pipeline": 0', "00002.json"),
        ("case.json", '{"format": "ovdebug-case", "version": 3}', "Upgrade ovdebug"),
    ],
)
def test_a_damaged_case_names_its_file(case, name, content, message):
    (case / name).unlink() if content is None else (case / name).write_text(content)
    with pytest.raises(od.OvdebugError, match=message):
        read_case(case)


@pytest.mark.parametrize("change", [{"max_new_tokens": "6"}, {"inputs": 5}, {"inputs": []}, {"generation_config": {}}])
def test_a_call_with_arguments_of_the_wrong_type_is_named(case, tiny, change):
    edit(case, 2, lambda entry: entry["arguments"].update(change))
    [pipeline], _ = screen(read_case(case), tiny)
    assert (pipeline.numbers, [number for number, _ in pipeline.lost]) == ([1, 2], [0])


def test_a_call_of_no_pipeline_is_refused(case):
    edit(case, 2, lambda entry: entry.update(pipeline=7))
    with pytest.raises(od.OvdebugError, match=r"00002\.json.*never built"):
        read_case(case)
