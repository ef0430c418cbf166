"""What a release has offered stays, and type checkers can see it."""

import inspect

import pytest

import ovdebug as od
from tests.commands import ROOT, python

RELEASED = (
    "CheckHook Comparison Event NonFiniteError OvdebugError OvdebugWarning PrintHook SaveHook Stepper StopOnNan Trace "
    "assert_close bf16_to_f32 compare diagnose diff export f32_to_bf16 find_recipe first_scalar fit flat_preview "
    "from_bitmap from_bytes from_npy highest infer load lowest max_diff ones open_pipeline per_token preview "
    "print_array print_expr print_tensor print_token_id ramp read_tensor record run_transformers save tensor_type "
    "to_numpy to_tensor watch watch_module weights zeros"
)


@pytest.mark.parametrize("name", [*RELEASED.split(), "capture", "bisect"])
def test_a_public_name_is_a_function_or_a_class(name):
    assert name in od.__all__
    assert inspect.isfunction(getattr(od, name)) or inspect.isclass(getattr(od, name))


def test_a_type_checker_sees_the_real_types(tmp_path):
    code = "import ovdebug as od\nreveal_type(od.diagnose('m').findings[0].confirmed)\nod.Stepper('m').rewind('1')\n"
    (tmp_path / "user.py").write_text(code)
    result = python("-m", "mypy", "--follow-imports=silent", tmp_path / "user.py", cwd=ROOT)
    assert "user.py:2: note: Revealed type is" in result.stdout and 'bool"' in result.stdout.splitlines()[0]
    assert 'user.py:3: error: Argument 1 to "rewind"' in result.stdout
