"""References are kept between commands, and never outlive what they were made from."""

import json
import os
import shutil

import pytest

import ovdebug as od
from ovdebug import kept
from ovdebug.experiments import identity
from ovdebug.experiments.lab import open_lab
from ovdebug.experiments.pace import Pace
from ovdebug.files import new_folder
from ovdebug.models import tokenizers
from ovdebug.releases.processes import here
from tests import models, plants
from tests.commands import assert_refused, ovdebug, strict_json
from tests.models import F32, PROMPT

UP = "model.layers.2.mlp.up_proj"


@pytest.fixture
def cache(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("OVDEBUG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OVDEBUG_KEEP", "1")
    return tmp_path / "cache"


def diagnose(export, reference, prompt=PROMPT, **options):
    lines = []
    result = od.diagnose(export, prompt, reference, max_new_tokens=3, progress=lines.append, **F32 | options)
    return result, [line.split()[0] for line in lines if "(kept" in line]


def stored(tmp_path, key, size):
    (folder := tmp_path / key).mkdir()
    (folder / "values").write_bytes(bytes(size))
    kept.keep(kept.Label(key, "owner/model", f"prompt {key}"), folder, [f"warning {key}"])


def test_the_next_question_gets_the_same_answer_without_the_reference(tiny, cache, tmp_path):
    broken, original = plants.scaled(tiny, tmp_path / "m", UP, 1.2), tiny.parent / "original"
    (first, reused), (second, again) = diagnose(broken, original), diagnose(broken, original)
    assert (first.findings[0].layer, first.findings[0].confirmed, reused) == (UP, True, [])
    assert again == ["Comparing", "Running", "Measuring", "Trying"]
    assert (str(second), len(second.layers)) == (str(first), len(first.layers))
    healthy, reused = diagnose(tiny, original)
    assert (healthy.healthy, reused) == (True, ["Running"])


@pytest.mark.parametrize("side", ["model", "reference"])
def test_a_file_that_changed_in_place_is_measured_again(side, tiny, cache, tmp_path):
    good = plants.scaled(tiny, tmp_path / "good", UP, 1.0)
    sides = {name: models.copy_of(good, tmp_path / name) for name in ("model", "reference")}
    assert diagnose(*sides.values())[0].healthy
    bad = plants.scaled(tiny, tmp_path / "bad", UP, 1.2) / "openvino_model.bin"
    assert bad.stat().st_size == (sides[side] / bad.name).stat().st_size
    shutil.copyfile(bad, sides[side] / bad.name)
    assert diagnose(*sides.values())[0].findings[0].layer == UP


@pytest.mark.slow
def test_a_template_that_holds_the_date_is_rendered_again_on_another_day(tiny, cache, tmp_path, monkeypatch):
    dated = plants.with_template(tiny, tmp_path / "m", lambda text: "{{ strftime_now('%d %b %Y') }}" + text)
    reference, reused = models.copy_of(dated, tmp_path / "reference"), []
    for zone in ("AAA12", "AAA-12", "AAA-12"):
        monkeypatch.setenv("TZ", zone)
        done = ovdebug("diagnose", dated, "--reference", reference, "-p", PROMPT, "-n", 2, models.F32_FLAG)
        assert done.stdout.startswith("Healthy")
        reused.append("full precision (kept" in done.stderr)
    assert reused == [False, False, True]


def test_the_least_recently_used_go_first_and_what_is_too_large_is_not_kept(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("OVDEBUG_KEEP", "0.00025")
    for age, key in enumerate("ab"):
        stored(tmp_path, key, 100_000)
        os.utime(cache / "references" / key / "about.json", (age, age))
    assert kept.fetch("a", tmp_path / "copy") == ["warning a"]
    stored(tmp_path, "c", 100_000)
    stored(tmp_path, "d", 300_000)
    assert {one.label.key for one in kept.list_kept()} == {"a", "c"}


@pytest.mark.parametrize("damaged", ["about.json", "content/values"])
def test_a_damaged_entry_is_not_used(damaged, cache, tmp_path):
    stored(tmp_path, "a", 100)
    (cache / "references" / "a" / damaged).write_bytes(b"{")
    assert kept.fetch("a", tmp_path / "copy") is None
    assert (kept.list_kept(), (tmp_path / "copy").exists()) == ([], False)


def test_the_command_lists_and_clears_them_but_leaves_exports(cache, tmp_path, monkeypatch):
    stored(tmp_path, "a", 2_000_000)
    (export := cache / "openvino-2026.1.0" / "model").mkdir(parents=True)
    assert "2.0 MB  owner/model  prompt a" in ovdebug("cache").stdout
    cleared = strict_json(ovdebug("cache", "--clear", "--json"))
    assert (cleared["references"], cleared["removed"] // 10**6, export.is_dir()) == ([], 2, True)
    monkeypatch.setenv("OVDEBUG_KEEP", "lots")
    assert_refused(ovdebug("cache"), "OVDEBUG_KEEP", "a number of GB")


def copy_over(path, content):
    """Change a file as `cp -p` of another with the same size and date does."""
    before = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (path.stat().st_size, path.stat().st_ino) == (before.st_size, before.st_ino)


def write_files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(bytes(1000))
    return [folder / name for name in names]


def test_a_checkpoint_that_was_replaced_by_one_of_the_same_size_and_date_is_run_again(tiny, cache, tmp_path):
    original = models.copy_of(tiny.parent / "original", tmp_path / "original")
    assert diagnose(tiny, original)[0].healthy

    def triple(weights):
        weights[f"{UP}.weight"] = weights[f"{UP}.weight"] * 3

    newer = plants.edit_checkpoint(original, tmp_path / "newer", triple)
    copy_over(original / "model.safetensors", (newer / "model.safetensors").read_bytes())
    result, reused = diagnose(tiny, original)
    assert (result.findings[0].layer, reused) == (UP, [])


@pytest.mark.parametrize(
    ("model", "changed", "counts"),
    [
        ("", "unet/diffusion_pytorch_model.safetensors", True),
        ("", "1_Router/query/config.json", True),
        ("openvino_model.xml", "1_Pooling/config.json", True),
        ("openvino_model.xml", "openvino_tokenizer.bin", True),
        ("m-00001-of-00002.gguf", "m-00002-of-00002.gguf", True),
        ("m.xml", "m.bin", True),
        ("m.xml", "other.bin", False),
        ("m.xml", "projects/config.json", False),
    ],
)
def test_a_key_follows_the_content_of_a_models_own_files(model, changed, counts, cache, tmp_path):
    [file, *_], name = write_files(tmp_path, changed, *filter(None, [model])), str(tmp_path / model)
    with open_lab():
        before = identity.key_of([name])
    copy_over(file, bytes(500) + b"x" + bytes(499))
    with open_lab():
        assert (identity.key_of([name]) != before) == counts


def test_a_command_reads_a_model_once_for_all_its_keys(cache, tmp_path, monkeypatch):
    files, read = write_files(tmp_path, "model.safetensors"), []
    identity.key_of([])
    monkeypatch.setattr(identity, "checksum", lambda path: read.append(path) or 0)
    with open_lab():
        assert identity.key_of([str(tmp_path)], 1) != identity.key_of([str(tmp_path)], 2)
    assert read == files


@pytest.mark.parametrize("action", ["clear", "make room", "fetch"])
def test_files_that_ovdebug_did_not_write_stay(action, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("OVDEBUG_KEEP", "0.00015")
    stored(tmp_path, "a", 100_000)
    root = cache / "references"
    shutil.copytree(root / "a", root / "backup")
    names = "paper.pdf", "golden/logits.npy", "site/content/index.md", ".partial-download/big", "a/content/notes.txt"
    theirs = [*write_files(root, *names), root / "backup/content/values", root / "site/about.json"]
    theirs[-1].write_text(json.dumps({"reference": "mine", "asked": "nothing", "files": {"index.md": []}}))
    os.utime(root / ".partial-download", (0, 0))
    if action == "clear":
        kept.clear()
    elif action == "make room":
        stored(tmp_path, "b", 100_000)
    else:
        assert not any(kept.fetch(key, tmp_path / "copy") for key in ("a", "golden", "site", "backup"))
    assert all(path.exists() for path in theirs)
    assert not (root / "a/content/values").exists()


def test_the_drafts_of_dead_processes_go_also_under_their_former_name(cache):
    names = ".ovdebug-draft-1", ".partial-a1b2c3d4", ".ovdebug-draft-new"
    write_files(root := cache / "references", *(f"{name}/draft/content/values" for name in names))
    for name in names[:2]:
        os.utime(root / name, (0, 0))
    kept.clear()
    assert [path.name for path in root.iterdir()] == [names[2]]


def test_the_command_does_not_call_the_users_folders_safe_to_delete(cache):
    write_files(cache, "thesis/chapter.tex", "references/paper.pdf", "openvino-2026.1.0/model/openvino_model.bin")
    listed = strict_json(ovdebug("cache", "--json"))
    assert list(listed["others"]) == [str(cache / "openvino-2026.1.0")]
    assert (listed["references"], listed["unknown"]) == ([], [str(cache / "references/paper.pdf")])


def test_a_file_that_came_into_an_output_folder_meanwhile_is_not_overwritten(tmp_path):
    with pytest.raises(od.OvdebugError, match="not overwritten"), new_folder(tmp_path / "out") as draft:
        (draft / "report.md").write_text("ours")
        [theirs] = write_files(tmp_path / "out", "report.md")
    assert theirs.read_bytes() == bytes(1000)


def test_a_tokenizer_is_converted_again_once_its_original_has_changed(tiny, tmp_path, monkeypatch):
    folder = models.copy_of(tiny, tmp_path / "m")
    monkeypatch.setattr(here, "tokenizers", tmp_path)
    monkeypatch.setattr(tokenizers, "too_new", lambda *_: "2099.1")
    monkeypatch.setattr(tokenizers, "_make_copy", lambda _, copy, __: copy.mkdir())
    first = tokenizers.suited(folder)
    assert tokenizers.suited(folder) == first
    copy_over(folder / "tokenizer.json", (folder / "tokenizer.json").read_bytes().swapcase())
    assert tokenizers.suited(folder) != first


def test_time_left_is_that_of_the_part_under_way():
    lines, times = [], iter([0, 50, 51, 60, 61, 70, 80])
    pace = Pace("Running", lines.append, lambda: next(times))
    for report in ((0.1, "the prompt"), (0.11, "the prompt"), (0.15, "the prompt"), (0.16, "the prompt")):
        pace(*report)
    pace(0.25, "the reply")
    pace(0.5, "the reply")
    assert lines == ["Running: 15% of the prompt, about 3 min left", "Running: 50% of the reply, about 20 s left"]
