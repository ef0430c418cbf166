"""Python at the debugger's prompt. transformers is the oracle."""

import ast

import numpy as np
import pytest

import ovdebug as od
from tests.debugger.oracle import forward, greedy


def test_expressions_see_the_last_steps_tensors_by_any_name(debugger):
    run, _ = debugger()
    run("step 3")
    expected = forward(greedy(2))
    logits, hidden = expected.logits[0, -1].numpy(), [one[0, -1].numpy() for one in expected.hidden_states]
    keys = expected.past_key_values.layers[3].keys.numpy()

    for line, value in {
        "p x.max()": logits.max(),
        "p logits[0, -1, np.int64(5)]": logits[5],
        "p model.layers.1.min() + layers.2[0, 0, 3]": hidden[2].min() + hidden[3][3],
        "p (layers.1*2).sum()": 2 * hidden[2].sum(),
        "p np.abs(kv.3.key).max()": np.abs(keys).max(),
        "p kv.3.key.T.shape": keys.T.shape,
        "p layers.0.self_attn.o_proj:input.size": 64,
        'p [t[f"layers.{i}"].std() for i in range(3)]': [one.std() for one in hidden[1:4]],
        'p [one.max() for one in t["model.layers.*"].values()][:3]': [one.max() for one in hidden[1:4]],
        "p [logits[0, 0, i] for i in tokens]": logits[greedy(3)],
        "p (lambda logits: logits + 1)(2)": 3,
        "p len('layers.1.mlp'), len(\"layers.9\")": (12, 8),
        "p 2*3": 6,
        "step.token_id": greedy(3)[2],
        "! len(prompt_ids)": keys.shape[2] - 2,
    }.items():
        np.testing.assert_allclose(ast.literal_eval(run(line)), value, atol=1e-4, err_msg=line)
    assert run("p logits[0, 0] * 0").startswith(f"logits[0, 0] * 0: f32[{logits.size}] min=")


def test_x_is_the_tensor_last_looked_at_and_follows_the_steps(debugger):
    run, stepper = debugger()
    run("step", "print layers.1[0, 0]", "print layers.*", "before = x", "step")

    assert float(run("p x.max()")) == pytest.approx(forward(greedy(1)).hidden_states[2][0, -1].max().item(), abs=1e-4)
    assert float(run("p before.max()")) == pytest.approx(forward([]).hidden_states[2].max().item(), abs=1e-4)
    assert run("p x[0, 0, :2]").startswith("step 1 model.layers.1[0, 0, :2]")

    def spoil(event):
        if event.name == "model.layers.2.mlp.up_proj" and event.step == 3:
            event.assign(event.array * 3)
        if event.name == "model.layers.3.mlp.act_fn" and event.step == 4:
            event.assign(event.array * np.nan)

    stepper.hooks.insert(0, spoil)
    run("break mismatch", "continue")
    assert float(run("p np.median(x / ref.x)")) == pytest.approx(3, abs=1e-3)
    assert float(run("p abs(ref.layers.2.mlp.up_proj - ref.x).max()")) == 0
    assert float(run("p ref.logits.max()")) == pytest.approx(forward(greedy(3)).logits[0, -1].max().item(), abs=1e-4)
    run("delete", "break nan", "continue")
    assert run("p np.isnan(x).sum()") == "128\n"


def test_variables_and_imports_stay_and_may_have_a_commands_name(debugger):
    run, _ = debugger()

    assert run("import math", "import numpy as np", "b = 2", "b += 1", "for i in range(2): b *= 2") == ""
    assert run("p math.sqrt(b + 4)") == "4.0\n"
    assert run("b") == "No breakpoints.\n"


def test_an_expression_can_be_assigned(debugger):
    run, stepper = debugger()

    run("step", "assign logits = -logits")
    assert stepper.tokens == [int(forward([]).logits[0, -1].argmin())]
    run("assign layers.*.mlp = 0")
    assert run('p [one.any() for one in t["layers.*.mlp"].values()]') == "[False, False, False, False]\n"


def test_errors_say_what_is_wrong_and_change_nothing(debugger):
    run, stepper = debugger()
    with pytest.raises(od.OvdebugError, match="No step has run"):
        run("p x.max()")
    run("step 2")

    for line, message in {
        "p 1 / 0": "ZeroDivisionError: division by zero",
        "p logits[0": "SyntaxError: '.' was never closed",
        "p logitz.max()": "NameError: .* Closest: logits",
        "p x.maximum()": "AttributeError",
        "p x[np.int64(7)]": "IndexError",
        "p layers.9.mlp.max()": "No layer matches 'layers.9.mlp'",
        "p layers.1.mlp.upproj + 1": "Closest: model.layers.1.mlp.up_proj",
        "p model.*.nothing": "No layer matches",
        "p mlp.max()": "means model.layers.0.mlp",
        "p t[3]": "by name",
        "p kv.9.key.max()": "no layer 9",
        "x[0] = 1": "read-only. Change a copy",
        "kv.0.key[0] = 1": "read-only",
        "x = 1": "x is the debugger's",
        "logits = 1; 1 / 0": "ZeroDivisionError",
        "raise EOFError": "EOFError",
        "stpe 3": "no command 'stpe'. Closest: step",
    }.items():
        with pytest.raises(od.OvdebugError, match=message):
            run(line)
    assert int(run("p x.argmax()")) == int(run("p logits.argmax()")) == greedy(2)[1]
    run("continue")
    assert stepper.tokens == greedy(8)
