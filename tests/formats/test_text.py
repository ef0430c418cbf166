import math

import numpy as np
import pytest

import ovdebug as od

VALUES = [1.5, -2.25, 300.0, 0.004]
NOISE = np.random.default_rng(0).normal(size=(20, 30)).astype(np.float32)


@pytest.fixture
def file(tmp_path):
    def write(content, name="x.txt", encoding="utf-8"):
        (tmp_path / name).write_bytes(content.encode(encoding))
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "content",
    [
        "1.5 -2.25\t300\n4e-3",
        "\ufeff1.5\r\n-2.25\r\n\r\n300\r\n.004\r\n",
        "1.5\r-2.25\r300\r0.004",
        "1.5,-2.25,300,0.004,\n",
        "1.5, -2.25,,\n,,,\n+300., 4E-03\n",
        "1.5;-2.25;\n300;0.004;",
        "1,5;-2,25\n300;0,004",
        "1,5; -2,25; 300; 4,0E-03",
        "1,5\t-2,25\n300\t0,004",
        "1,5\n-2,25\n300\n0,004",
        '"1,5";"-2,25"\n"300";"0,004"',
        '"1,5","-2,25"\n300,"0,004"',
        "```\n1.5 -2.25 300 0.004\n```",
        '"1.5","-2.25","300","0.004"',
        "# step 1, of 2\n1.5 -2.25  # 7 7\n300 0.004 #1",
        "1.5\xa0\N{MINUS SIGN}2.25 300 0.004",
        "[1.5, -2.25, 300, 0.004]",
        "x = [np.float32(1.5), np.float32(-2.25), 300, tensor(0.004)]",
        "{1.5f, -2.25f, 300.f, 4e-3f};",
        "tensor([ 1.5000, -2.2500, 300.0000, 0.0040], device='cuda:0', grad_fn=<AddBackward0>)",
        "0: 1.5\n1: -2.25\n2: 300\n3: 0.004\n",
    ],
)
def test_text_as_people_save_it(file, content):
    assert od.load(file(content)).tolist() == VALUES


@pytest.mark.parametrize(
    "title", ["logits", "Layer 3 output", "a,b", "sep=;", 'T\n""\nx', "shape: [2, 2]", "=== ref ===\n\nx y"]
)
def test_a_title_is_skipped_and_said_to_be(file, title):
    with pytest.warns(od.OvdebugWarning, match="skipped the title"):
        assert od.load(file(f"{title}\n1.5 -2.25\n300 0.004")).tolist() == VALUES


def test_powershell_redirection_and_an_upper_case_suffix(file):
    assert od.load(file("1.5\r\n-2.25\r\n300\r\n0.004\r\n", "X.CSV", "utf-16")).tolist() == VALUES


def test_nan_and_inf_of_every_compiler(file):
    values = od.load(file("nan -nan NaN -nan(ind) nan(snan) 1.#QNAN -1.#IND00 inf 1.#INF00 Infinity -1.#INF -INF"))
    np.testing.assert_array_equal(values, [math.nan] * 7 + [math.inf] * 3 + [-math.inf] * 2)


@pytest.mark.parametrize("show", [str, repr, lambda array: str(array.tolist())], ids=["print", "repr", "list"])
@pytest.mark.parametrize("array", [NOISE[:6].reshape(2, 3, 30), np.arange(6).reshape(1, 6), NOISE[:2] > 0])
def test_a_print_keeps_its_shape(file, show, array):
    loaded = od.load(file(show(array)))
    assert loaded.shape == array.shape
    np.testing.assert_allclose(loaded, array, rtol=1e-6, atol=1e-8)


def test_a_torch_print_matches_its_tensor(file):
    tensor = pytest.importorskip("torch").tensor(NOISE[:3], requires_grad=True) * 1
    assert od.read_tensor(file(str(tensor)), tensor)
    with pytest.raises(od.OvdebugError, match="elided"):
        od.load(file(str(tensor.repeat(20, 1))))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1\n2\n3.x\n4", "line 3 has '3.x'"),
        ("1.0 abc\n2 3", "line 1 has 'abc'"),
        ("abc 1.0 2.0\n2 3 4", "line 1 has 'abc'"),
        ("N/A\n1\n2", "line 1 has 'N/A'"),
        ("1\n#N/A\n2", "line 2 has '#N/A'"),
        ("1 ½", "line 1 has '½'"),
        ("hello world", "line 1 has 'hello'"),
        ("# nothing\n", "no numbers"),
        ("1,2,3\n4,,6", "line 2 has an empty cell"),
        ('1\n""\n3', "line 2 has an empty cell"),
        ('x\n""\n3', "line 2 has an empty cell"),
        ("1,5\n2,25\n", "line 1 has '1,5', which may be one number or several"),
        ("12.5\n1,234.5\n", "line 2 has '1,234.5', which may be"),
        ("1.234,5;2,5", "may be one number"),
        ("1 234,5;2,5", "may be one number"),
        ("1\u202f234.5 2", "thousands grouped"),
        ('1.5,"1,234.5"', "line 1 has '1,234.5', which may have its thousands grouped"),
        ('504,"16,376"', "thousands grouped"),
        ("504;16.376", "thousands grouped"),
        (repr(np.zeros((100, 100))), "elided"),
        ("[[1, 2],\n [3]]", "line 2 has 1 items"),
        ("[[1, 2], 3]", "do not nest"),
        ("[[1, 2], [3, 4]", "never closed"),
        ("0: 1.5\n7: 2.5", "line 2 should read '1: <value>'"),
        (f"{2**53 + 1} 0.5", "no one type holds"),
        (f"{2**64 - 1} -1", "no one type holds"),
    ],
)
def test_what_could_be_misread_is_refused_with_its_cause(file, content, cause):
    with pytest.raises(od.OvdebugError) as caught:
        od.load(file(content))
    assert "x.txt" in str(caught.value) and cause in str(caught.value)


def test_the_number_of_values_settles_what_commas_mean(file):
    path = file("1,5\n2,25\n")
    assert od.load(path, shape=[2]).tolist() == [1.5, 2.25]
    assert od.load(path, shape=[2, 2]).tolist() == [[1, 5], [2, 25]]
    assert od.read_tensor(path, np.float32([1.5, 2.25]))
    with pytest.warns(od.OvdebugWarning):
        assert od.load(file("a,b\n1,5\n2,25\n")).tolist() == [1, 5, 2, 25]


@pytest.mark.parametrize("separator", ["\n", " ", ",", ", ", ";", "\r\n"])
@pytest.mark.parametrize("last", [2**53 + 1, 2**64 - 1, 0.5])
def test_long_text_is_exact_across_blocks(file, separator, last):
    values = [*range(100_000, 130_000), last]
    assert od.load(file(separator.join(map(str, values)))).tolist() == values


def test_a_bad_number_far_down_has_its_line(file):
    with pytest.raises(od.OvdebugError, match="line 50002 has 'oops'"):
        od.load(file("# c\n" + "1.25\n" * 50_000 + "oops\n"))


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
@pytest.mark.parametrize(("form", "says"), [("%g", "6 digits"), ("%.4f", "4 decimals"), ("%.3e", "4 digits")])
def test_the_default_tolerance_allows_for_few_digits_and_no_more(tmp_path, form, says, scale):
    values = NOISE * np.float32(scale)
    np.savetxt(tmp_path / "x.txt", values, form)

    result = od.read_tensor(tmp_path / "x.txt", values)

    assert result and f"widened for text of {says}" in str(result)
    assert not od.read_tensor(tmp_path / "x.txt", values, rtol=0, atol=0)
    values[3, 3] += 10 * result.max_abs + 1e-4 * scale + 2e-6
    assert od.read_tensor(tmp_path / "x.txt", values).mismatches == 1


def test_short_numbers_are_not_taken_for_rounded_ones(file):
    assert od.read_tensor(file("1.5 2.25 3 100.5"), np.float32([1.501, 2.251, 3.001, 100.51])).mismatches == 4
