"""Comparisons that must not pass, and healthy ones that must, in f32 and in 16 bits."""

import json
import shutil

import ml_dtypes
import numpy as np
import openvino_genai as genai
import pytest

import ovdebug as od
from tests import models, plants
from tests.commands import ovdebug, strict_json
from tests.models import PROMPT, as_flags
from tests.traces.test_traces import write

BLOCKS = "model.layers.*"


def generate(model, hooks, steps=4, taps=BLOCKS, prompts=(PROMPT,), **options):
    with od.Stepper(model, taps=taps, hooks=hooks, **options) as stepper:
        for prompt in prompts:
            list(stepper.start(prompt).generate(steps))


def recorded(model, folder, *hooks, **options):
    with od.record(folder) as hook:
        generate(model, [*hooks, hook], **options)
    return folder


def checked(model, reference, *hooks, partial=False, **options):
    hook = od.CheckHook(reference, report=None, partial=partial)
    generate(model, [*hooks, hook], **options)
    return hook


def changing(name, change):
    return lambda event: event.assign(change(event.array.astype(np.float32))) if event.name == name else None


def rewritten(source, folder, change):
    """Copy a trace with `change(name, values)` applied to each tensor."""
    trace = od.Trace(source)
    with od.record(folder) as hook:
        for step in trace.steps:
            for name, entry in trace.entries(step).items():
                hook(od.Event(entry.kind, name, step, change(name, trace[step, name]), trace.run))
    return folder


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    """distilgpt2, whose logits lie near -70 and whose first token has three huge channels, and its trace in f32."""
    model = od.export(models.DISTILGPT2)
    return model, recorded(model, tmp_path_factory.mktemp("gpt2") / "t", taps="transformer.h.*", **models.F32)


def test_logits_far_from_zero_are_judged_as_a_distribution(precision, gpt2, tmp_path):
    model, reference = gpt2
    healthy = recorded(model, tmp_path / "a", taps="transformer.h.*", steps=1, **precision)
    assert od.diff(healthy, reference, partial=True)

    def changed(folder, change):
        return od.diff(
            rewritten(healthy, tmp_path / folder, lambda name, x: change(x) if name == "logits" else x), reference
        )

    stops = changed("b", lambda x: x + np.float32(30) * (np.arange(x.shape[-1]) == 50256))
    assert [pair.name for pair in stops.mismatches] == ["logits"]
    assert "the logit of token 50256 is off by +30" in str(stops)
    assert "the reference's times 1.1" in str(changed("c", lambda x: x * np.float32(1.1)))
    assert not changed("d", lambda x: x + np.float32(5)).mismatches


def test_a_check_fails_for_a_model_that_answers_nothing(precision, gpt2, tmp_path):
    silent = plants.edit_graph(gpt2[0], tmp_path / "m", plants.biased_logit(50256, 30))
    result = ovdebug("run", silent, "-p", PROMPT, "-n", 4, "--check", gpt2[1], *as_flags(precision))
    assert result.returncode == 1
    assert "took different tokens at step 0: 50256" in result.stdout


def test_huge_channels_do_not_hide_an_error_in_the_others(precision, gpt2, tmp_path):
    def spoil(values):
        row = values[0, 0]
        row *= np.where(np.abs(row) < np.sort(np.abs(row))[-3], 1.4, 1)
        return values

    hook = changing("transformer.h.1", spoil)
    result = checked(gpt2[0], gpt2[1], hook, taps="transformer.h.*", steps=1, **precision)
    assert result.mismatches[0].name == "transformer.h.1"
    assert result.mismatches[0].comparison.rel_l2 < 0.1


@pytest.mark.slow
def test_a_real_model_matches_its_own_recording_and_its_original(precision, smollm, record_original, tmp_path):
    arguments = ["run", smollm, "-p", PROMPT, "-n", 2, *as_flags(precision)]
    own = recorded(smollm, tmp_path / "t", steps=2, **precision)
    result = ovdebug(*arguments, "--check", own)
    assert (result.returncode, "match: 0 of 70 tensors differ" in result.stdout) == (0, True), result.stdout
    assert od.diff(own, record_original(models.SMOLLM), partial=True)


def test_what_was_not_reached_is_no_pass_unless_accepted(precision, tiny, tmp_path):
    whole, short = (recorded(tiny, tmp_path / str(steps), steps=steps, **precision) for steps in (8, 1))

    def kill(event):
        if event.step == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        recorded(tiny, tmp_path / "killed", kill, steps=8, **precision)
    for ours, theirs, why in ((tmp_path / "killed", whole, "did not finish"), (short, whole, "Steps only in expected")):
        for sides in ((ours, theirs), (theirs, ours)):
            assert (od.diff(*sides).verdict, bool(od.diff(*sides, partial=True))) == ("INCOMPLETE", True)
        assert why in str(od.diff(ours, theirs))
    assert checked(tiny, short, steps=8, **precision).verdict == "INCOMPLETE"
    assert checked(tiny, whole, steps=1, **precision).verdict == "INCOMPLETE"
    assert checked(tiny, short, steps=8, partial=True, **precision)
    result = od.diagnose(tiny, None, short, max_new_tokens=32, **precision)
    assert (result.verdict, result.findings) == ("incomplete", ())
    assert "The reference has 1 of the 32 steps that were asked for." in result.gaps


def test_the_commands_exit_with_1_until_partial_is_given(tiny, tmp_path):
    whole, short = (recorded(tiny, tmp_path / str(steps), steps=steps) for steps in (3, 1))
    for command in (["compare", short, whole], ["run", tiny, "-p", PROMPT, "-n", 3, "--check", short]):
        refused, accepted = ovdebug(*command), ovdebug(*command, "--partial")
        assert (refused.returncode, accepted.returncode) == (1, 0)
        assert "INCOMPLETE" in refused.stdout
        assert "--partial" in refused.stdout
        assert "Steps only in" in accepted.stdout


def test_every_turn_of_a_chat_is_compared(precision, tiny, tmp_path):
    def second_turn_only(event):
        if event.run.number == 1 and event.name == "model.layers.2":
            event.assign(-event.array)

    def chat(folder, *hooks):
        with (
            od.record(tmp_path / folder) as hook,
            od.open_pipeline(genai.LLMPipeline, tiny, "CPU", taps=BLOCKS, hooks=[*hooks, hook], **precision) as pipe,
        ):
            history = genai.ChatHistory()
            for prompt in (PROMPT, "And the sea?"):
                history.append({"role": "user", "content": prompt})
                history.append({"role": "assistant", "content": pipe.generate(history, max_new_tokens=2).texts[0]})
        return tmp_path / folder

    healthy, again, broken = chat("a"), chat("b"), chat("c", second_turn_only)
    assert "of 2 runs" in od.diff(again, healthy).summary
    assert od.diff(again, healthy)
    assert od.diff(broken, healthy).summary.startswith("MISMATCH: in run 1")
    assert od.diff(od.Trace(broken, run=0), od.Trace(healthy, run=0))


@pytest.mark.parametrize(
    ("ours", "theirs", "said"),
    [
        ({"num_beams": 3, "num_return_sequences": 3}, {"num_beams": 3}, "different ids"),
        ({"num_beams": 3, "length_penalty": 2.0}, {"num_beams": 3}, "different scores"),
        ({"max_new_tokens": 6}, {}, "go on beyond"),
    ],
)
def test_all_that_a_pipeline_returned_is_compared(ours, theirs, said, tiny, tmp_path):
    for name, settings in (("a", ours), ("b", theirs)):
        with (
            od.record(tmp_path / name, steps=[0]) as hook,
            od.open_pipeline(genai.LLMPipeline, tiny, "CPU", hooks=hook, **models.F32) as pipe,
        ):
            pipe.generate(od.to_tensor([[5, 40, 77]], "i64"), **{"max_new_tokens": 4} | settings)
    result = od.diff(tmp_path / "a", tmp_path / "b")
    assert (bool(result), said in str(result)) == (False, True)


@pytest.mark.parametrize("name", ["model.layers.3", "logits"])
def test_inf_on_both_sides_is_no_agreement(name, tiny, tmp_path):
    with od.record(tmp_path / "t", only=name) as hook:
        generate(tiny, [changing(name, lambda x: np.full_like(x, np.inf)), hook], steps=1)
    assert od.diff(tmp_path / "t", tmp_path / "t").verdict == "INCOMPLETE"


def test_statistics_show_a_temperature_and_ignore_a_shift(precision, tiny, tmp_path):
    for name, change in (("plain", lambda x: x), ("shifted", lambda x: x + 1), ("hot", lambda x: x * 1.1)):
        with od.record(tmp_path / name, statistics_only=True) as hook:
            generate(tiny, [changing("logits", change), hook], steps=1, **precision)
    assert [bool(od.diff(tmp_path / name, tmp_path / "plain")) for name in ("shifted", "hot")] == [True, False]


def test_a_pattern_that_compares_nothing_is_no_pass(tiny, tmp_path):
    reference, only = recorded(tiny, tmp_path / "t", steps=1), ["logits", "model.layer.2"]
    generate(tiny, [hook := od.CheckHook(reference, only)], steps=1)
    for result in (hook, od.diff(reference, reference, only=only)):
        assert list(result.gaps) == ["Nothing was compared for model.layer.2."]


@pytest.mark.parametrize(
    ("name", "text"), [("run1/x.dat", "{}"), ("ids.json", '{{"ids": [1, 2, {}]}}'), ("logits.log", "0.5 {}")]
)
def test_values_in_odd_places_are_not_passed_over(name, text, tmp_path):
    for side in (1, 2):
        for run in ("", "run1"):
            od.save(tmp_path / f"side{side}" / run / "a.npy", np.ones(3))
        (tmp_path / f"side{side}" / name).write_text(text.format(side))
    assert od.diff(tmp_path / "side1", tmp_path / "side2").verdict == "INCOMPLETE"


def test_nan_on_both_sides_is_counted_and_is_no_agreement(precision, tiny, tmp_path):
    spoil = changing("model.layers.1", lambda x: x * np.nan)
    one, other = (recorded(tiny, tmp_path / name, spoil, steps=2, **precision) for name in "ab")
    for result in (od.diff(one, other), checked(tiny, other, spoil, steps=2, **precision)):
        assert result.verdict == "INCOMPLETE"
        assert "NaN on both sides, in 8 tensors" in str(result)
        assert "top-1" not in str(result)


def test_a_requested_tap_needs_a_partner(precision, tiny, tmp_path):
    reference = recorded(tiny, tmp_path / "t", taps="model.layers.1", steps=1, **precision)
    taps = ["--tap", "model.layers.1", "--tap", "model.layers.2"]
    result = ovdebug("run", tiny, "-p", PROMPT, "-n", 1, "--check", reference, *taps, *as_flags(precision))
    assert result.returncode == 1
    assert "No partner, only in actual: model.layers.2" in result.stdout
    both = recorded(tiny, tmp_path / "both", taps=taps[1::2], steps=1, **precision)
    assert od.diff(both, reference).gaps == ("No partner, only in actual: model.layers.2",)
    assert "limits: logits within" in str(od.diff(reference, both))
    assert od.diff(reference, both)


def test_an_output_needs_a_partner_and_a_layer_does_not(tmp_path):
    def trace(folder, **kinds):
        run = od.Trace(write(tmp_path / f"blank-{folder}", [{"x": [1.0]}])).run
        with od.record(tmp_path / folder) as hook:
            for name, kind in kinds.items():
                hook(od.Event(kind, name, 0, np.ones(3, np.float32), run))
        return tmp_path / folder

    plain = trace("a", y="output")
    assert od.diff(trace("b", y="output", z="layer"), plain)
    assert od.diff(trace("c", y="output", z="output"), plain).verdict == "INCOMPLETE"
    assert od.diff(plain, tmp_path / "c").verdict == "INCOMPLETE"


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_no_file_of_a_folder_is_skipped_in_silence(dtype, tmp_path):
    def folder(name, deep=0, raw=0):
        (tmp_path / name / "layers").mkdir(parents=True)
        np.save(tmp_path / name / "input.npy", np.ones(4, dtype))
        np.save(tmp_path / name / "layers" / "l0.npy", np.arange(4, dtype=dtype) + deep)
        (np.arange(4, dtype=dtype) + raw).tofile(tmp_path / name / "logits.dat")
        return tmp_path / name

    same = folder("same")
    assert od.diff(folder("copy"), same)
    assert [pair.name for pair in od.diff(folder("deep", deep=1), same).mismatches] == ["layers/l0"]
    assert od.diff(folder("raw", raw=1), same).verdict == "INCOMPLETE"
    assert [pair.name for pair in od.diff(tmp_path / "raw", same, dtype=dtype).mismatches] == ["logits"]
    for name, value in (("same", 0), ("copy", 1)):
        path = tmp_path / name / "program1_network1_0_conv_dst0__f32__1_16_1_1__b_fs_yx_fsv16.bin"
        np.full(16, value, np.float32).tofile(path)
    assert "Not compared" in str(refused := od.diff(tmp_path / "copy", same))
    assert not refused


@pytest.mark.parametrize("spelling", ["%.18e", "%d", "%.1f"])
def test_whole_numbers_in_text_are_exact(spelling, tmp_path):
    for name, ids in (("a", [128000, 7]), ("b", [128001, 7])):
        np.savetxt(tmp_path / f"{name}.txt", ids, fmt=spelling)
    assert strict_json(ovdebug("compare", tmp_path / "a.txt", tmp_path / "b.txt", "--json"))["mismatches"] == 1
    assert not od.read_tensor(tmp_path / "a.txt", np.float32([128001, 7]))
    assert od.read_tensor(tmp_path / "a.txt", np.int64([128000, 7]))


def test_what_differs_between_the_runs_is_listed_and_the_jump_is_named(tiny, tmp_path):
    first, worst = "model.layers.0.mlp.up_proj", "model.layers.2.mlp.down_proj"
    broken = plants.scaled(plants.scaled(tiny, tmp_path / "m1", first, 1.04), tmp_path / "m2", worst, 3)
    ours = recorded(broken, tmp_path / "a", taps="**", steps=1, KV_CACHE_PRECISION="f32", **models.F32)
    theirs = recorded(tiny, tmp_path / "b", taps="**", steps=1, KV_CACHE_PRECISION="f16", **models.F32)
    manifest = json.loads((theirs / "manifest.json").read_text())
    manifest["versions"]["openvino"] = "2025.4"
    (theirs / "manifest.json").write_text(json.dumps(manifest))

    result = od.diff(ours, theirs)

    assert (result.mismatches[0].name, result.jump.name) == (first, worst)
    assert result.differences["KV_CACHE_PRECISION"] == ("f32", "f16")
    lines = str(result).splitlines()
    assert lines[1].startswith("  setup: ")
    assert any(line.startswith("  setup: openvino is ") and line.endswith("against 2025.4") for line in lines)


def test_what_an_embedding_pipeline_returned_is_compared(tmp_path):
    model, kinds = od.export(models.MINILM), genai.TextEmbeddingPipeline.PoolingType
    for name, kind in (("cls", kinds.CLS), ("mean", kinds.MEAN)):
        config = genai.TextEmbeddingPipeline.Config(pooling_type=kind)
        with (
            od.record(tmp_path / name) as hook,
            od.open_pipeline(genai.TextEmbeddingPipeline, model, "CPU", config=config, hooks=hook) as pipe,
        ):
            pipe.embed_query(PROMPT)
            pipe.start_embed_query_async(PROMPT)
            pipe.wait_embed_query()
    result = od.diff(tmp_path / "cls", tmp_path / "mean")
    assert [pair.name for run in (result, *result.others) for pair in run.mismatches] == ["result", "result"]
    assert "pooling_type=CLS" in result.differences["config"][0]


def test_another_text_from_the_same_tokens_is_a_difference(tiny, tmp_path):
    reference = recorded(tiny, tmp_path / "a")
    other = shutil.copytree(reference, tmp_path / "b")
    manifest = json.loads((other / "manifest.json").read_text())
    manifest["runs"][0]["text"] = "another text"
    (other / "manifest.json").write_text(json.dumps(manifest))
    assert "returned different text" in str(od.diff(other, reference))
    assert not od.diff(other, reference)


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e5m2, ml_dtypes.bfloat16, np.float16])
@pytest.mark.slow
def test_a_fall_to_a_coarser_type_does_not_widen_a_recordings_tolerance(dtype, ovdebug_reference, tmp_path):
    values = np.random.default_rng(0).normal(size=64).astype(np.float32)
    ovdebug_reference.folder = tmp_path
    od.save(tmp_path / "fell.npy", values)
    od.save(tmp_path / "always.npy", values.astype(dtype))
    ovdebug_reference.check(values.astype(dtype), "always")
    with pytest.raises(pytest.fail.Exception, match="values differ"):
        ovdebug_reference.check(values.astype(dtype), "fell")


def test_pytest_fails_a_run_whose_temperature_is_off(precision, gpt2, ovdebug_reference, tmp_path):
    ovdebug_reference.folder = tmp_path
    recorded(gpt2[0], tmp_path / "run", taps=(), steps=1, **precision)
    with pytest.raises(pytest.fail.Exception, match=r"times 1\.1"), ovdebug_reference.run() as hook:
        generate(gpt2[0], [changing("logits", lambda x: x * 1.1), hook], taps=(), steps=1, **precision)
