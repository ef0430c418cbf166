"""The HTML report and the notebook fragments, in a real browser."""

import io
import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from PIL import Image

import ovdebug as od
from ovdebug.diagnosis.findings import Finding, Quoted
from ovdebug.diagnosis.result import LayerDetail
from ovdebug.report.html.comparisons import files_page
from ovdebug.report.html.diagnoses import diagnosis_page
from ovdebug.report.html.page import write_page
from ovdebug.shell import for_a_shell
from ovdebug.tensors.view import View
from ovdebug.traces.patterns import EVERY_LAYER, matches
from tests import plants, staged_faults
from tests.commands import assert_refused, ovdebug, strict_json
from tests.models import F32, F32_FLAG, tiny

HOSTILE = """</script><img src=x onerror="console.error('ran')"><!-- $(exit 1) {{7*7}}"""
FAULTY = "model.layers.2.mlp.up_proj"


@pytest.fixture(scope="module")
def broken(tmp_path_factory):
    return plants.scaled(tiny(), tmp_path_factory.mktemp("html") / "broken", FAULTY, 3.0)


@pytest.fixture(scope="module")
def diagnosis(broken):
    return od.diagnose(broken, HOSTILE, tiny(), max_new_tokens=6, **F32)


def click_cell(page, x, y):
    """Click the heat map at these shares of its width and height."""
    page.locator("#map").scroll_into_view_if_needed()
    box = page.locator("#heat").bounding_box()
    page.mouse.click(box["x"] + x * box["width"], box["y"] + y * box["height"])


def cells(page, selector):
    return [row.locator("td").all_text_contents() for row in page.locator(f"{selector} tr:has(td)").all()]


def lightness(page):
    """Return the heat map's pixels as [step, layer]."""
    width, values = page.evaluate(
        """() => {
            const map = document.getElementById("heat");
            const copy = new OffscreenCanvas(map.width, map.height).getContext("2d");
            copy.drawImage(map, 0, 0);
            return [map.width, copy.getImageData(0, 0, map.width, map.height).data.join(" ")];
        }"""
    )
    return np.array(values.split(), int).reshape(-1, width, 4) @ [0.21, 0.72, 0.07, 0]


def test_diagnose_writes_a_page_that_leads_with_the_cause(visit, broken, tmp_path):
    arguments = [
        "diagnose",
        broken,
        "-p",
        HOSTILE,
        "--reference",
        tiny(),
        "-n",
        4,
        F32_FLAG,
        "--json",
        "--html",
        "r.html",
    ]

    result = ovdebug(*arguments, cwd=tmp_path)

    assert result.returncode == 1, result.stderr
    page = visit(tmp_path / "r.html")
    assert FAULTY in page.locator("section").first.locator("h1").text_content()
    assert page.text_content("#prompt") == HOSTILE
    assert page.text_content("#layer h2") == FAULTY
    assert page.text_content("#command") == for_a_shell(["ovdebug", *arguments])[1]
    document, setup = strict_json(result), page.text_content("#setup")
    for key, value in {"device": "CPU", "backend": "PA", **document["properties"], **document["versions"]}.items():
        assert f"{key}{value}" in setup


def test_clicks_show_the_token_and_the_layer_that_were_clicked(visit, diagnosis, tmp_path):
    write_page(tmp_path / "r.html", diagnosis_page(diagnosis))
    page, layers = visit(tmp_path / "r.html"), diagnosis.layers

    page.click("[data-side=reference] [data-step='4']")
    step = diagnosis.steps[4]
    assert page.text_content("#token h2") == f"step 4, KL {step.kl:.3g}"
    assert [row[0] for row in cells(page, "#token")] == [f"{one.token_id}[{one.text}]" for one in step.actual]
    assert [row[3] for row in cells(page, "#token")] == [f"{one.probability:.1%}" for one in step.expected]
    assert page.text_content("[data-side=model]") == "".join(diagnosis.actual.pieces)
    page.click(f"[data-side=model] [data-step='{diagnosis.first_divergent_step + 1}']")
    assert "Not measured" in page.text_content("#token")

    place = [layer.name for layer in layers].index(FAULTY)
    click_cell(page, (place + 1.5) / len(layers), 3.5 / 6)
    assert page.text_content("#layer h2") == layers[place + 1].name
    page.keyboard.press("ArrowLeft")
    layer = layers[place]
    assert page.text_content("#layer h2") == FAULTY
    # Weights three times too large give an error of twice the reference.
    assert page.text_content("#picked-error").startswith("Error at step 3: own 2,")
    rows, worst = cells(page, "#layer"), int(np.abs(layer.actual - layer.expected).argmax())
    assert ["max", f"{layer.actual.max():.4g}", f"{layer.expected.max():.4g}"] in rows
    assert rows[5][:3] == [f"[{worst}]", f"{layer.actual[worst]:.6g}", f"{layer.expected[worst]:.6g}"]
    assert page.locator("#histogram path").count() == 2
    assert max(layers, key=lambda one: one.peak).name in page.text_content("#headroom-note")

    page.fill("#filter", "no such layer")
    click_cell(page, 0.5, 0.5)
    page.fill("#filter", "k_proj")
    click_cell(page, 0.3, 0.5)
    assert page.text_content("#layer h2") == "model.layers.1.self_attn.k_proj"


@pytest.fixture
def report(visit, diagnosis, tmp_path):
    write_page(tmp_path / "r.html", diagnosis_page(diagnosis))
    return visit(tmp_path / "r.html")


def shown_layers(page):
    """Return the layers of the heat map, by going through it with the arrow keys."""
    names = []
    page.focus("#map")
    count = int(page.text_content("#count").split()[0])
    for _ in range(count):
        page.keyboard.press("ArrowLeft")
    for _ in range(count):
        names.append(page.text_content("#layer h2"))
        page.keyboard.press("ArrowRight")
    return names


def test_the_line_under_the_map_follows_the_keys_and_the_pointer(report, diagnosis):
    layers = diagnosis.layers
    click_cell(report, 10.5 / len(layers), 2.5 / 6)
    report.keyboard.press("ArrowRight")
    report.keyboard.press("ArrowDown")
    assert report.text_content("#cell").startswith(f"{layers[11].name}, step 3:")

    box = report.locator("#heat").bounding_box()
    report.mouse.move(box["x"] + 2, box["y"] + 2)
    assert report.text_content("#cell").startswith(f"Under the pointer (click to pick): {layers[0].name}, step 0:")
    report.mouse.move(0, 0)
    assert report.text_content("#cell").startswith(f"{layers[11].name}, step 3:")


def test_a_search_never_leaves_a_hidden_layer_in_the_panel(report, diagnosis):
    click_cell(report, 0.5 / len(diagnosis.layers), 0.5)

    report.fill("#filter", "up_proj")
    assert report.text_content("#layer h2") == FAULTY
    assert ": own 2," in report.text_content("#picked-error")
    report.fill("#filter", "no such layer")
    assert report.text_content("#layer") == "No layer matches the search."
    assert report.text_content("#cell") == report.text_content("#leads") == ""
    report.fill("#filter", "")
    assert report.text_content("#layer h2") == diagnosis.layers[0].name


@pytest.mark.parametrize(
    ("typed", "pattern"),
    [
        ("UP_Proj", "**up_proj"),
        ("MODEL.layers.*.mlp.up_proj", "model.layers.*.mlp.up_proj"),
        ("model.layers.2.*", "model.layers.2.**"),
        ("layers.*.MLP.*_proj", "**.layers.*.mlp.*_proj"),
        ("model.layers.2.**", "model.layers.2.**"),
        ("**:input", "**:input"),
        ("layers.*.mlp.ga", "**.gate_proj"),
    ],
)
def test_the_search_takes_text_and_tap_patterns_in_any_case(report, diagnosis, typed, pattern):
    report.fill("#filter", typed)

    assert shown_layers(report) == [one.name for one in diagnosis.layers if matches(one.name, [pattern])] != []


def test_after_back_the_menu_and_the_search_agree_with_the_map(visit, report, tmp_path):
    report.select_option("#measure", "accumulated")
    report.fill("#filter", "mlp")
    (tmp_path / "other.html").write_text("<p>another page")
    visit(tmp_path / "other.html").go_back()
    report.wait_for_timeout(200)  # A browser restores a form after the page has loaded.

    before = lightness(report)
    report.dispatch_event("#measure", "change")
    np.testing.assert_array_equal(lightness(report), before)


def test_the_largest_error_is_named_for_each_measure(report, diagnosis):
    for measure in ("own", "accumulated"):
        report.select_option("#measure", measure)
        errors = np.array([getattr(one, measure) for one in diagnosis.layers])
        size, name, step = re.match(r".*: (\S+) in (\S+) at step (\d+)", report.text_content("#largest")).groups()
        named = errors[[one.name for one in diagnosis.layers].index(name), int(step)]
        assert named == pytest.approx(errors.max(), rel=0.01)
        assert float(size) == pytest.approx(errors.max(), rel=0.05)
        click_cell(report, 0.01, 0.5)
        report.click("#largest button")
        assert report.text_content("#cell").startswith(f"{name}, step {step}:")


@pytest.mark.parametrize("off", [-20, 0, 20])
def test_a_click_near_the_mark_picks_the_blamed_layer(report, off):
    click_cell(report, 0.01, 0.5)
    mark = report.locator(".flag").bounding_box()

    report.mouse.click(mark["x"] + mark["width"] / 2 + off, mark["y"] + mark["height"] / 2)

    assert report.text_content("#layer h2") == FAULTY


def test_long_replies_are_scrolled_to_where_they_part(visit, diagnosis, tmp_path):
    long, ended = (replace(diagnosis.expected, pieces=(" token",) * count) for count in (2000, 1500))
    result = replace(diagnosis, steps=diagnosis.steps[:1] * 2000, actual=ended, expected=long)
    write_page(tmp_path / "r.html", diagnosis_page(replace(result, first_divergent_step=1500)))

    page = visit(tmp_path / "r.html")

    for side, step in (("model", 1499), ("reference", 1500)):
        frame = page.locator(f"[data-side={side}]").bounding_box()
        token = page.locator(f"[data-side={side}] [data-step='{step}']").bounding_box()
        assert frame["y"] <= token["y"] <= frame["y"] + frame["height"] - token["height"]
    assert page.evaluate("scrollY") == 0
    assert "KL is how far" in page.text_content("body")


def test_a_page_shows_what_there_is_when_a_side_could_not_run(visit, diagnosis, tmp_path):
    bare = replace(diagnosis, actual=None, steps=(), layers=(), first_divergent_step=None, backend=None, properties={})
    write_page(tmp_path / "r.html", diagnosis_page(bare))

    page = visit(tmp_path / "r.html")

    assert page.text_content("[data-side=reference]") == "".join(diagnosis.expected.pieces)
    assert "backendunknown" in page.text_content("#setup")
    assert not page.locator("#heat, [data-side=model]").count()


@pytest.mark.parametrize(("scheme", "sign"), [("light", -1), ("dark", 1)])
def test_the_fault_stands_out_by_lightness_alone(visit, diagnosis, tmp_path, scheme, sign):
    write_page(tmp_path / "r.html", diagnosis_page(diagnosis))
    page = visit(tmp_path / "r.html")
    page.emulate_media(color_scheme=scheme)
    page.reload()

    for measure in ("own", "excess"):
        page.select_option("#measure", measure)
        columns = sign * lightness(page).mean(axis=0)
        assert diagnosis.layers[columns.argmax()].name == FAULTY
        assert columns.max() - np.median(columns) > 150


@pytest.mark.parametrize("steps", [512, 2048])
def test_a_large_run_stays_small_and_keeps_a_fault_of_one_cell(visit, diagnosis, tmp_path, steps):
    random = np.random.default_rng(0)
    names = [f"model.layers.{block}.self_attn.projection_{part}" for block in range(80) for part in range(14)]
    names[777] += HOSTILE
    errors = random.uniform(1e-4, 1e-3, (len(names), 2, steps))
    errors[777, 0, 300] = np.inf
    values = random.normal(size=(2, 1024)).astype(np.float32)
    layers = [LayerDetail(n, n, *e, 0.01, 30.0, 1, 1, *values) for n, e in zip(names, errors, strict=True)]
    reply = replace(diagnosis.expected, pieces=(HOSTILE, *[" token"] * (steps - 1)))
    hostile = Finding("layer", Quoted(HOSTILE, (HOSTILE,), HOSTILE))
    large = replace(diagnosis, layers=layers, steps=diagnosis.steps[:1] * steps, actual=reply, expected=reply)

    write_page(tmp_path / "r.html", diagnosis_page(replace(large, findings=(hostile, hostile), remarks=(HOSTILE,))))

    assert (tmp_path / "r.html").stat().st_size < 5e6
    page = visit(tmp_path / "r.html")
    click_cell(page, 0.1, 0.1)
    assert page.text_content("#layer h2").startswith(("model.layers.7.", "model.layers.8."))
    pixels = lightness(page)
    y, x = np.unravel_index(pixels.argmin(), pixels.shape)
    click_cell(page, (x + 0.5) / pixels.shape[1], (y + 0.5) / pixels.shape[0])
    assert page.text_content("#layer h2") == names[777]
    assert re.match(r"Error at step (300|29\d-30\d|300-30\d): own not finite", page.text_content("#picked-error"))


@pytest.mark.parametrize("statistics_only", [False, True])
def test_compare_writes_a_page_for_two_traces(visit, broken, tmp_path, statistics_only):
    runs = {}
    for name, model in (("a", broken), ("b", tiny())):
        with (
            od.record(tmp_path / name, statistics_only=statistics_only) as hook,
            od.Stepper(model, taps=EVERY_LAYER, hooks=hook, **F32) as stepper,
        ):
            runs[name] = [stepper.start(HOSTILE).step(" sky"), stepper.step(" blue"), stepper.step(100)]

    result = ovdebug("compare", "a", "b", "--html", "r.html", cwd=tmp_path)

    assert result.returncode == 1, result.stderr
    page = visit(tmp_path / "r.html")
    assert page.text_content("h1") == result.stdout.splitlines()[0]
    assert page.text_content("#layer h2") == FAULTY
    assert page.text_content("[data-side=reference]").startswith(" sky blue")
    assert page.locator("#measure option").all_text_contents() == ["accumulated error"]
    assert page.locator("#histogram").count() == (not statistics_only)
    page.click("[data-side=model] [data-step='1']")
    if statistics_only:
        assert "Not measured" in page.text_content("#token")
    else:
        assert cells(page, "#token")[0][::2] == [str(runs[name][1].top(1)[0]).rpartition(" ")[0] for name in "ab"]
        peak = max(np.abs(od.Trace(tmp_path / "a")[step, FAULTY]).max() for step in range(3))
        assert f"Largest magnitude {peak:.3g}," in page.text_content("#layer")


def test_compare_writes_a_page_for_folders_with_other_names_and_shapes(visit, tmp_path):
    np.savez(tmp_path / "a.npz", **{HOSTILE: np.ones(4), "wide": np.ones(3), "ids": np.arange(3), "text": ["a"]})
    np.savez(tmp_path / "b.npz", **{HOSTILE: np.ones(4), "long": np.ones(5), "ids": np.arange(3), "text": ["a"]})

    result = ovdebug("compare", "a.npz", "b.npz", "--map", "wide=long", "--html", "r.html", cwd=tmp_path)

    assert result.returncode == 1, result.stderr
    page = visit(tmp_path / "r.html")
    assert ["type", "f64[3]", "f64[5]"] in cells(page, "#layer")
    page.fill("#filter", "script")
    click_cell(page, 0.5, 0.5)
    assert page.text_content("#layer h2") == HOSTILE


def test_compare_writes_a_page_for_two_files_and_never_over_one(visit, tmp_path):
    expected = np.random.default_rng(0).normal(size=(300, 400)).astype(np.float32)
    actual = expected.copy()
    actual[299, 7], actual[5, 5] = np.nan, actual[5, 5] + 2
    np.save(tmp_path / "a.npy", actual)
    np.save(tmp_path / "b.npy", expected)

    assert_refused(ovdebug("compare", "a.npy", "b.npy", "--html", "b.npy", cwd=tmp_path), "not an HTML file")
    result = ovdebug("compare", "a.npy", "b.npy", "--html", "r.html", cwd=tmp_path)

    assert result.returncode == 1, result.stderr
    page = visit(tmp_path / "r.html")
    assert "2 of 120000 values differ" in page.text_content("h1")
    assert [(row[0], row[3]) for row in cells(page, "#layer")[-2:]] == [("[299, 7]", "nan"), ("[5, 5]", "2")]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_nan_shows_in_the_map_of_differences_where_its_indices_say(visit, tmp_path, scheme):
    expected = np.random.default_rng(0).normal(size=(2, 160, 480)).astype(np.float32)
    actual = expected.copy()
    actual[1, 45, 207] = np.nan
    paths = tmp_path / "a.npy", tmp_path / "b.npy"
    views = View.of_array(actual), View.of_array(expected)
    write_page(tmp_path / "r.html", files_page(od.compare(actual, expected), paths, views))
    page = visit(tmp_path / "r.html")
    page.emulate_media(color_scheme=scheme)

    def brightness(cell):
        return np.array(Image.open(io.BytesIO(page.screenshot(clip=cell.bounding_box()))).convert("L"))[1:-1, 1:-1]

    cell = page.locator("rect", has_text="nan")
    assert cell.text_content() == "[1, 45, 202] to [1, 49, 209]: nan"
    assert np.median(brightness(cell)) < 30, "the cell is dark"
    assert brightness(cell).max() > 200, "and has a cross"
    assert brightness(page.locator("rect", has_text="[1, 45, 210] to")).min() > 230, "which stays inside it"
    box, row = cell.bounding_box(), page.locator("text.row", has_text="[1, 45-49, :]").bounding_box()
    assert box["y"] < row["y"] + row["height"] / 2 < box["y"] + box["height"]
    first = page.locator("rect", has_text="[0, 0, 180] to").bounding_box()
    assert first["x"] <= page.locator("text.column", has_text="180").bounding_box()["x"] < first["x"] + first["width"]
    assert page.locator("h2").first.text_content() == "Model minus reference"
    assert page.locator("#layer tr").first.locator("th").all_text_contents() == ["", "model", "reference"]


def test_results_render_in_a_notebook_as_text(visit, diagnosis, tmp_path):
    values = np.arange(-6.0, 6).reshape(1, 3, 4)
    values[0, 1, 1] = np.nan
    for name, scale in (("a", 1), ("b", 2)):
        np.savez(tmp_path / name, **{HOSTILE: np.ones(2) * scale})
    step = od.Stepper(tiny()).start("Why").step("<image>")
    shown = [
        (od.preview(values, HOSTILE), f"{HOSTILE}: f64[1,3,4] min=-6 max=5"),
        (od.preview([HOSTILE[:30]]), HOSTILE[:30]),
        (od.preview(np.zeros((0, 3))), "empty"),
        (od.compare(["<img src=x>"], ["b"]), "act = '<img src=x>'"),
        (step, "step 0: 3[<image>]"),
        (od.diff(tmp_path / "a.npz", tmp_path / "b.npz"), f"{HOSTILE}00.51"),
        (replace(diagnosis, remarks=(HOSTILE,)), diagnosis.findings[0].summary),
    ]
    (tmp_path / "n.html").write_bytes("".join(["<meta charset=utf-8>", *(x._repr_html_() for x, _ in shown)]).encode())

    page = visit(tmp_path / "n.html")

    for card, (_, text) in zip(page.locator(".ovdebug").all(), shown, strict=True):
        assert text in card.text_content()
    titles = [f"{list(index)}: {value:g}" for index, value in np.ndenumerate(values)]
    assert page.locator("rect title").all_text_contents() == titles
    assert not page.locator("script").count()


@pytest.mark.parametrize("shape", [(), (7,), (200_003,), (1, 37, 101), (3, 70_001), (50_000, 3, 1)])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int8])
def test_each_cell_of_a_thumbnail_is_the_largest_of_its_part(shape, dtype):
    values = np.asarray(np.random.default_rng(0).normal(size=shape) * 20).astype(dtype)
    matrix = np.atleast_2d(values.squeeze()).astype(np.float64)

    grid = od.preview(values).thumbnail

    height, width = matrix.shape
    assert grid.shape == (min(height, 16), min(width, 48))
    for (row, column), cell in np.ndenumerate(grid):
        top, bottom = (edge * height // grid.shape[0] for edge in (row, row + 1))
        left, right = (edge * width // grid.shape[1] for edge in (column, column + 1))
        assert abs(cell) == np.abs(matrix[top:bottom, left:right]).max()
        assert cell in matrix[top:bottom, left:right]


def test_the_stages_stand_in_a_row_above_what_each_side_saw(visit, tmp_path):
    subject, fault = staged_faults.subject("qwen2_vl", tmp_path), staged_faults.changed_mean("qwen2_vl")
    result = fault.diagnose(subject, tmp_path / "model", prompt=HOSTILE, reference=subject.export, **F32)
    write_page(tmp_path / "report.html", diagnosis_page(result))
    page = visit(tmp_path / "report.html")
    assert page.locator("#stages .first b").all_text_contents() == ["picture"]
    assert len({item.bounding_box()["y"] for item in page.locator("#stages li").all()}) == 1
    sizes = page.locator(".exhibit img").evaluate_all("all => all.map(one => [one.naturalHeight, one.naturalWidth])")
    assert sizes == [[84, 112]] * 3
    upright = np.array(Image.fromarray(subject.asked["images"]).resize((112, 84)))
    assert np.abs(result.exhibits[0].expected - upright.astype(int)).mean() < 3


def test_the_arrow_keys_work_after_a_pick_by_link_and_leave_alt_to_the_browser(report, diagnosis):
    names = [one.name for one in diagnosis.layers]
    report.click("#largest button")
    report.keyboard.press("ArrowRight")
    assert report.text_content("#layer h2") == names[names.index(FAULTY) + 1]

    key = "new KeyboardEvent('keydown', {key: 'ArrowLeft', altKey: true, cancelable: true})"
    assert report.evaluate(f"document.getElementById('map').dispatchEvent({key})"), "the event is not cancelled"
    assert report.text_content("#layer h2") == names[names.index(FAULTY) + 1]


def test_a_layer_that_only_inherits_its_error_says_so_and_leads_to_the_fault(report):
    assert not report.locator("#inherited").count()
    report.fill("#filter", "model.layers.2.mlp.down_proj")
    assert "comes from earlier layers" in report.text_content("#inherited")
    assert "Fed the reference's inputs" in report.text_content("#layer")
    assert FAULTY in report.text_content("#hidden")

    report.click("#inherited button")
    assert (report.text_content("#layer h2"), report.input_value("#filter")) == (FAULTY, "")


def test_a_small_tensor_has_a_row_for_each_row_and_its_labels_keep_their_size(visit, tmp_path):
    expected = np.zeros((40, 64), np.float32)
    actual = expected.copy()
    actual[17, 33] = 1
    views = View.of_array(actual), View.of_array(expected)
    write_page(tmp_path / "r.html", files_page(od.compare(actual, expected), (tmp_path / "a", tmp_path / "b"), views))
    page = visit(tmp_path / "r.html")
    page.set_viewport_size({"width": 360, "height": 800})

    assert page.locator("text.row").all_text_contents() == [f"[{row}, :]" for row in range(40)]
    cell, label = (
        page.locator("rect", has_text="[17, 33]: 1").bounding_box(),
        page.locator("text.row").nth(17).bounding_box(),
    )
    assert cell["y"] < label["y"] + label["height"] / 2 < cell["y"] + cell["height"]
    assert label["height"] >= 10 and page.evaluate("document.documentElement.scrollWidth") <= 360
