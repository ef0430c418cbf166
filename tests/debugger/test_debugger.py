"""`ovdebug debug`, through a pipe, at a pseudo-terminal and command by command. transformers is the oracle."""

import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

import ovdebug as od
from ovdebug.debugger import references, timeline
from ovdebug.debugger.commands import Commands
from ovdebug.debugger.references import StepReference
from ovdebug.models.exports import find_export
from ovdebug.runners.devices import FULL_PRECISION
from tests.commands import assert_refused, ovdebug
from tests.debugger.oracle import PROMPT, forward, greedy, original
from tests.models import SMOLLM, tiny

EXACT = [f"--property={name}={value}" for name, value in FULL_PRECISION.items()]


def reply_ids(output):
    return [int(one) for one in re.findall(r"(?:^| )(\d+)\[", re.findall(r"reply \(\d+\):(.*)", output)[-1])]


def test_a_piped_script_goes_back_forces_a_token_and_goes_on_past_mistakes():
    script = "\ufeff# a comment\nstep 4\nback 2\nstpe\nback 9\nsave logits \0.npy\n"
    script += "force 100\ncontinue\ntokens\nhelp\nquit\nstep\n"

    result = ovdebug("debug", tiny(), "-p", PROMPT, "--no-chat-template", "-n", 7, *EXACT, input=script)

    assert result.returncode == 0, result.stderr
    assert reply_ids(result.stdout) == greedy(7, [*greedy(2), 100]) != greedy(7)
    assert "Ended by the limit of 7 tokens" in result.stdout
    assert "save NAME[slice] FILE" in result.stdout
    assert result.stdout.endswith("(ovdebug) quit\n")
    errors = [line for line in result.stderr.splitlines() if line.startswith("error:")]
    assert len(errors) == 3
    assert "Closest: step" in errors[0]


def test_a_reference_that_does_not_exist_is_refused_at_once(tmp_path):
    assert_refused(ovdebug("debug", tiny(), "-p", PROMPT, "--reference", tmp_path / "gone", input=""), "gone")


@pytest.mark.parametrize("flags", [["--generation", "top_k=3"], ["--image", __file__]])
def test_a_text_model_refuses_other_inputs_before_compiling(flags):
    for model in (tiny(), SMOLLM):
        result = ovdebug("debug", model, "-p", PROMPT, *flags, input="")
        assert_refused(result, f"Leave {flags[0]} out")
        assert "Compiling" not in result.stderr


def test_the_reference_says_what_it_does_and_runs_once_for_a_step(capsys):
    line = timeline.Timeline(find_export(tiny()), "CPU", FULL_PRECISION, {"prompt": PROMPT})
    commands = Commands(line, StepReference(str(tiny()), None, None), 8)

    def said(*lines):
        for line in lines:
            commands.run(line)
        return capsys.readouterr().err

    assert re.fullmatch(
        r"Loading the reference.*\nRunning the reference .* step 2 ...\n", said("s 3", "compare logits")
    )
    assert said("compare layers.1", "step", "compare logits") == ""
    assert "up to step 1" in said("back 2", "compare logits")


def test_where_tells_the_step_the_stop_and_what_was_changed(debugger):
    run, stepper = debugger()
    assert run("where").startswith("before step 0")

    run("step", "force 100", "assign layers.1.mlp = 0", "break 3", "continue", "print layers.2")
    lines = run("where").splitlines()

    assert lines[0].startswith(f"at step 3: {stepper.tokens[3]}[")
    assert [int(one) for one in re.findall(r" (\d+)\[", lines[1])] == [*original()[1].encode(PROMPT), *stepper.tokens]
    assert lines[2:] == [
        "stopped at step 3 by breakpoint 1 (step 3): reached",
        "step 1 has assigned values in model.layers.1.mlp",
        f"step 1 was forced to take {stepper.steps[1].label}",
        "x is model.layers.2",
    ]
    assert not re.search("stopped|assigned|forced", run("back 3", "where"))


@pytest.mark.parametrize("variant", ["original", "fp32"])
def test_restart_undoes_all_changes_and_keeps_the_breakpoints(debugger, variant):
    run, stepper = debugger(reference=tiny("llama", variant))
    run("restart", "break 4", "force 100", "assign kv.0.value = 1", "step", "assign model.norm = 0", "compare logits")

    assert "stopped at step 4" in run("restart", "continue")
    assert stepper.tokens == greedy(5)

    shown = run('restart "the sea\\n"', "continue", "compare logits", "compare kv.**")
    assert stepper.prompt_ids == original()[1].encode("the sea\n")
    assert (shown.count(": match"), "stopped at step 4" in shown) == (9, True)


@pytest.mark.parametrize("kind", ["original", "fp32", "trace", "files"])
def test_assigning_the_cache_fixes_the_steps_that_follow(debugger, tmp_path, kind):
    reference, assignments = tiny("llama", "original" if kind == "original" else "fp32"), ["assign kv.**"]
    expected = forward(greedy(2)).past_key_values.layers
    if kind == "trace":
        with od.record(reference := tmp_path / "trace") as hook:
            od.run_transformers(tiny("llama", "original"), PROMPT, 3, taps="kv.**", hooks=hook, chat_template=False)
    if kind == "files":
        for block, layer in enumerate(expected):
            np.save(tmp_path / f"kv.{block}.key.npy", layer.keys)
            np.save(tmp_path / f"kv.{block}.value.npy", layer.values)
        assignments = [f"assign {path.stem} {path}" for path in tmp_path.glob("*.npy")]
    run, stepper = debugger(reference=reference)
    forced, right = [f"force {token}" for token in greedy(3)], forward(greedy(3)).logits[0, -1]
    run(forced[0], "assign layers.0 = 1", *forced[1:], "step")
    broken = stepper.steps[-1].logits

    assert "kv.2.key, which was: MISMATCH" in run("back", *assignments)

    np.testing.assert_allclose(stepper.kv(3).value, expected[3].values, atol=1e-4)
    # Looking at a step that was left behind runs it again, which must not lose what was assigned after it.
    assert "kv.1.key (assigned)" in run("step 2", "back 2", "print layers.1", "print kv.1.key", "step")
    assert np.abs(broken - right.numpy()).max() > 0.5
    np.testing.assert_allclose(stepper.steps[-1].logits, right, atol=1e-4)
    run("back 2", forced[2], "step")
    np.testing.assert_allclose(stepper.steps[-1].logits, broken, atol=1e-5)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no pseudo-terminals that pexpect can drive")
def test_a_terminal_completes_remembers_and_survives_ctrl_c(tmp_path):
    import termios

    import pexpect
    from pexpect.fdpexpect import fdspawn

    # Without a stop token, `continue` runs until it is interrupted.
    model = tmp_path / "model"
    model.mkdir()
    for file in tiny().iterdir():
        (model / file.name).write_bytes(file.read_bytes())
    (model / "generation_config.json").write_text('{"ignore_eos": true}')
    arguments = ["-m", "ovdebug", "debug", str(model), "-p", PROMPT, "--no-chat-template", "-n", "1000000", *EXACT]
    env = os.environ | {"HOME": str(tmp_path), "XDG_STATE_HOME": str(tmp_path), "TERM": "xterm", "NO_COLOR": "1"}
    env["PROMPT_TOOLKIT_NO_CPR"] = "1"
    # pexpect.spawn would run Python in a fork of this process, where OpenVINO's threads are gone.
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (50, 200))
    launch = f"import os, signal, sys; os.login_tty({theirs}); signal.signal(signal.SIGINT, signal.SIG_DFL); "
    launch += "os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    process = subprocess.Popen([sys.executable, "-c", launch, *arguments], env=env, pass_fds=[theirs])
    os.close(theirs)
    child = fdspawn(ours, encoding="utf-8", timeout=60)

    def enter(keys, expected):
        child.expect_exact("\x1b[?2004h")  # The line editor has taken the terminal.
        child.send(keys)
        child.expect(expected)
        return child.match

    try:
        enter("step 3\r", rf" 2  {greedy(3)[2]}\[")
        enter("back\r", "at step 1")
        enter("\x1b[A\r", "at step 0")
        enter("fo\t", "rce")
        child.send(" 100\r")
        child.expect("forced")
        enter("print model.layers.2.mlp.gate\t", "_proj")
        child.send("\r")
        child.expect(r"step 1 model.layers.2.mlp.gate_proj: f32\[1,1,128\]")
        enter("p abs(ref.layers.2.mlp.gate\t", "_proj")
        child.send(").ndim + 1000\r")
        child.expect("Loading the reference")
        child.expect("1003")
        enter("half a line\x03", r"\x1b\[\?2004l")
        enter("continue\r", r"\n +6  \d+\[")
        child.send("\x03")
        child.expect(r"Interrupted at step (\d+):")
        reached = int(child.match[1])
        enter(f"back {reached - 4}\r", "at step 4")
        enter("step 3\r", r"\n +7  \d+\[")
        assert reply_ids(enter("tokens\r", r"reply \(8\):.*\n")[0]) == greedy(8, [*greedy(1), 100])
        enter("\x04", pexpect.EOF)
        assert process.wait(60) == 0
    finally:
        process.kill()
        child.close()
    assert "+force 100" in next(tmp_path.rglob("history")).read_text()


def test_ctrl_c_inside_a_step_leaves_the_earlier_steps_whole(debugger):
    run, stepper = debugger()
    stepper.hooks.append(
        lambda event: (event.step, event.name) == (3, "model.layers.1") and signal.raise_signal(signal.SIGINT)
    )

    with pytest.raises(KeyboardInterrupt):
        run("continue")

    stepper.hooks.pop()
    assert stepper.tokens == greedy(3)
    assert "step 2 model.layers.0: match" in run("compare model.layers.0")
    run("continue")
    assert stepper.tokens == greedy(8)


@pytest.mark.parametrize("kept", [timeline.KEPT_BYTES, 0], ids=["kept", "computed again"])
def test_any_tensor_can_be_saved_after_going_back(debugger, tmp_path, monkeypatch, kept):
    monkeypatch.setattr(timeline, "KEPT_BYTES", kept)
    monkeypatch.chdir(tmp_path)
    run, stepper = debugger()

    run("step 5", "back 2", 'save layers.1[0, -1, ::2] "a b.npy"', "save logits l.npy", "save kv.3.value v.npy")

    expected = forward(greedy(2))
    np.testing.assert_allclose(np.load("a b.npy"), expected.hidden_states[2][0, -1, ::2], atol=1e-4)
    np.testing.assert_allclose(np.load("l.npy"), expected.logits[:, -1:], atol=1e-4)
    np.testing.assert_allclose(np.load("v.npy"), expected.past_key_values.layers[3].values, atol=1e-4)
    assert f"[[{greedy(2)[-1]}]]" in run("print input_ids")
    assert f"kv.3.key: f32[1,2,{len(stepper.prompt_ids) + 2},16]" in run("kv 3")
    ranked = re.findall(r"(?m)^(\d+)\[", run("top 4"))
    assert [*map(int, ranked)] == expected.logits[0, -1].topk(4).indices.tolist()
    assert not any(step.forced for step in stepper.steps)


@pytest.mark.parametrize(("variant", "kept"), [("original", 1 << 20), ("fp32", 1 << 20), ("fp32", 0)])
def test_a_reference_model_follows_the_tokens_taken(debugger, monkeypatch, variant, kept):
    monkeypatch.setattr(references, "KEPT_BYTES", kept)
    run, _ = debugger(reference=tiny("llama", variant))

    for commands in (["step"], ["step"], ["force 100", "step"], ["back 3", "force 101", "step"], ["back 2"]):
        shown = run(*commands, "compare logits", "compare model.layers.**")
        assert "logits: match" in shown
        assert "layers.3.mlp: match" in shown
        assert "MISMATCH" not in shown


@pytest.mark.parametrize("portable", [False, True], ids=["taps", "cuts"])
def test_assigning_the_reference_fixes_a_step_until_it_is_undone(debugger, portable):
    run, stepper = debugger("int4", portable=portable)
    expected = forward([100]).logits[0, -1].numpy()

    assert "MISMATCH" in run("force 100", "step", "compare logits")
    broken = stepper.steps[-1].logits
    run("assign model.norm", "step", "back")

    assert np.abs(stepper.steps[-1].logits - expected).max() < 0.05 < np.abs(broken - expected).max()
    assert "model.norm (assigned): match" in run("compare model.norm")
    run("back", "step")
    np.testing.assert_allclose(stepper.steps[-1].logits, broken, atol=1e-5)


def test_a_file_is_compared_and_assigned(debugger, tmp_path):
    run, stepper = debugger()
    logits = forward([]).logits.numpy().copy()
    logits[0, -1, 77] += 50
    np.save(file := tmp_path / "logits.npy", logits)

    assert "[0, 0, 77] ref = 50." in run("step", f"compare logits {file}")
    run(f"assign logits {file}", "step 2")

    assert stepper.tokens == greedy(3, [77])


def test_a_trace_is_a_reference_only_as_far_as_it_took_the_same_tokens(debugger, tmp_path):
    with od.record(tmp_path / "trace") as hook:
        od.run_transformers(tiny("llama", "original"), PROMPT, 3, hooks=hook, chat_template=False)
    run, stepper = debugger(reference=tmp_path / "trace")

    assert "stopped at step 3: breakpoint 1 cannot be checked. Nothing was compared" in run("b mismatch", "continue")
    run("delete", "back 3", "force 100", "step")
    with pytest.raises(od.OvdebugError, match="took another token at step 1"):
        run("compare logits")
    assert "model.layers.2: match" in run("back", "compare model.layers.2")
    assert len(stepper.steps) == 2


def test_each_breakpoint_stops_at_the_first_step_that_meets_it(debugger):
    run, stepper = debugger(limit=12)
    tokens = greedy(12)
    margins = [float(-forward(tokens[:step]).logits[0, -1].topk(2).values.diff()) for step in range(12)]
    narrowest, second = sorted(margins)[:2]
    pieces = [original()[1].decode([token]) for token in tokens]
    spanned = next(i for i in range(1, 12) if re.fullmatch(r"[ \w]+", pieces[i - 1] + pieces[i], re.ASCII))

    for condition, expected in {
        "5": 5,
        "step 0": 0,
        f"token {tokens[6]}": tokens.index(tokens[6]),
        f"token {pieces[spanned].strip()}": tokens.index(tokens[spanned]),
        f'text "{pieces[spanned - 1]}{pieces[spanned]}"': spanned,
        f"margin {(narrowest + second) / 2}": margins.index(narrowest),
    }.items():
        assert f"stopped at step {expected} by" in run(f"break {condition}", "continue"), condition
        run("delete", f"back {len(stepper.steps)}")
    assert "stopped" not in run("break nan", "break mismatch", "break divergence", "continue")
    assert stepper.tokens == tokens


def test_breakpoints_name_the_first_layer_that_is_wrong(debugger):
    run, stepper = debugger()

    def spoil(event):
        if event.name == "model.layers.2.mlp.up_proj" and event.step in (2, 4):
            event.assign(event.array * (-30 if event.step == 2 else np.nan))

    stepper.hooks.insert(0, spoil)

    shown = run("break mismatch", "break divergence", "break nan", "continue")
    assert re.search(r"stopped at step 2 by breakpoint 1 .* first model.layers.2.mlp.up_proj: MISMATCH", shown)
    assert f"the reference {greedy(3)[2]}[" in shown
    shown = run("delete 1", "delete 2", "continue")
    assert "breakpoint 3 (NaN or Inf): step 4 layer model.layers.2.mlp.up_proj has 128 NaN" in shown


def test_bad_commands_say_why_and_change_nothing(debugger, tmp_path):
    run, stepper = debugger()
    np.save(short := tmp_path / "short.npy", np.zeros(3))
    np.save(wild := tmp_path / "wild.npy", np.array([[10**6]]))
    with pytest.raises(od.OvdebugError, match="No step has run"):
        run("print logits")
    run("step 2")

    for line, message in {
        "step -1": "whole number",
        "force 99999": "outside the model's vocabulary",
        "force 5 99999": "outside the model's vocabulary",
        "print model.layers.9.mlp": "Closest: model.layers",
        "print logits[0, 5]": "does not fit",
        "print logits[::0]": "does not fit",
        "save logits[__import__('os')] a.npy": "not an index",
        "print": "Usage: print",
        "restart ' '": "prompt is empty",
        "where to": "takes nothing",
        f"assign kv.1.key {short}": "shapes differ",
        "assign kv.9.key": "no layer 9",
        "assign kv.*.kye": "Closest: kv",
        "assign logits = logits[0, 0, :3]": "same shape",
        "assign input_ids = 0.5": "does not fit i64",
        "save logits": "Usage: save",
        f"save model.layers.* {short}": "holds one tensor",
        f"assign logits {short}": "shapes differ",
        f"assign input_ids {wild}": "outside the model's vocabulary",
        "compare beam_idx gone.npy": "Cannot read",
        "kv 4": "no layer 4",
        "break token nosuchtoken": "No token is",
        "break margin nan": "no condition",
        "delete 7": "no breakpoint 7",
    }.items():
        with pytest.raises(od.OvdebugError, match=message):
            run(line)
    run("continue")
    assert stepper.tokens == greedy(8)


def test_force_takes_a_text_or_several_ids_and_an_expression_can_stop_the_run(debugger):
    run, stepper = debugger()
    ids = original()[1].encode(" the sea is", add_special_tokens=False)
    run("break 0", 'force " the sea is"', "force 100 101", "force 102[a b] 103[]]", "delete")
    assert len(ids) > 2 and stepper.tokens == [*ids, 100, 101, 102, 103]

    peaks = [float(forward(greedy(step)).logits[0, -1].max()) for step in range(6)]
    limit = sum(sorted(peaks)[-2:]) / 2
    shown = run("restart", f"break if logits.max() > {limit}", "next 6")
    assert f"stopped at step {np.argmax(peaks)} by breakpoint 2" in shown
    assert "cannot be checked. ValueError" in run("break if logits > 0", "next")
    with pytest.raises(od.OvdebugError, match="SyntaxError"):
        run("break if 1 +")
