"""Each kind of result, as a reader sees its page in a real browser."""

import io

import numpy as np
import pytest
from PIL import Image

import ovdebug as od
from ovdebug.report.html.diagnoses import check_page, diagnosis_page
from ovdebug.report.html.page import write_page
from tests import models, plants, staged_faults
from tests.diagnosis.test_whole_replies import DOWN, EXACT, ONSET, captured, late
from tests.models import F32, PROMPT

UP = "model.layers.2.mlp.up_proj"


@pytest.fixture
def show(visit, tmp_path):
    def open_page(result, page=diagnosis_page):
        write_page(tmp_path / "r.html", page(result))
        return visit(tmp_path / "r.html")

    return open_page


def rows(page, table):
    return [row.locator("td").all_inner_texts() for row in page.locator(f"{table} tr:has(td)").all()]


def test_a_healthy_page_says_what_was_checked_against_what(show, tiny):
    result = od.diagnose(tiny, PROMPT, max_new_tokens=4, thorough=True, **F32)
    page = show(result)

    assert page.text_content("h1").startswith("Healthy as far as checked")
    assert not page.locator(".fault, .flag, .parted").count()
    shown = {(step, why) for _, steps, _, why in rows(page, "#coverage") for step in steps.split(", ")}
    assert shown == {(one.step, one.why) for one in result.coverage}
    assert rows(page, "#coverage")[0][0] == "nothing to compare with"


def test_several_findings_each_have_their_owner_their_advice_and_their_evidence(show, tiny, tmp_path):
    broken = plants.with_template(plants.scaled(tiny, tmp_path / "a", UP, 3), tmp_path / "b", lambda own: "Hi " + own)
    result = od.diagnose(broken, PROMPT, tiny, max_new_tokens=4, thorough=True, **F32)
    page = show(result)

    assert [one.cause for one in result.findings][:2] == ["input", "layer"]
    first = page.locator("#findings > div").inner_text()
    parts = [result.findings[0].summary, "Whose fault:", "What to do:", result.findings[0].python, "Evidence:"]
    assert sorted(parts, key=first.index) == parts
    page.click("#statement-1 summary")
    assert all(line in page.inner_text("#statement-1") for line in result.findings[1].evidence)
    assert page.text_content("#layer h2") == UP


def test_nan_in_the_layer_map_has_a_colour_and_a_legend_of_its_own(show, tiny, tmp_path):
    broken = plants.edit_graph(tiny, tmp_path / "m", plants.behind_output(UP, plants.times(np.nan)))
    page = show(od.diagnose(broken, PROMPT, tiny, max_new_tokens=3, **F32))

    assert page.text_content("#layer h2") == UP
    assert "own not finite" in page.text_content("#picked-error")
    assert "NaN" in page.text_content("#scale")
    pixels = np.array(Image.open(io.BytesIO(page.locator("#heat").screenshot())).convert("RGB"))
    assert (pixels == (0x00, 0xB7, 0xD4)).all(axis=-1).any()


def test_replies_that_differ_late_open_there_and_the_map_counts_the_replys_steps(show, tiny, tmp_path):
    ids = od.Stepper(tiny).start(PROMPT).prompt_ids
    case, _ = captured(plants.edit_graph(tiny, tmp_path / "m", late(ids, 8)), ids, tmp_path, **EXACT)
    result = od.diagnose(case, reference=models.tiny(), thorough=True)
    page, step = show(result), result.first_divergent_step

    assert step >= ONSET
    assert page.locator(".text .parted").evaluate_all("all => all.map(one => +one.dataset.step)") == [step] * 2
    assert page.text_content("#token h2").startswith(f"step {step}, KL")
    taken = [f"{side.tokens[step]}[{side.pieces[step]}]" for side in (result.actual, result.expected)]
    assert page.locator("#token tr:has(td)").first.locator("td").all_text_contents()[::2] == taken
    assert page.text_content("#layer h2") == DOWN
    assert int(page.text_content("#picked-error").split()[3].rstrip(":")) >= ONSET


def test_a_vlms_page_explains_its_stages_and_shows_its_pictures_and_tokens(show, tmp_path):
    subject, fault = staged_faults.subject("llava", tmp_path), staged_faults.changed_mean("llava")
    result = fault.diagnose(subject, tmp_path / "model", reference=subject.export, thorough=True, **F32)
    page, step = show(result), result.first_divergent_step

    assert step is not None
    assert "right by itself" in page.inner_text("#stages li:last-child")
    assert "the same result" not in " ".join(page.locator("section:has(#stages) > p").all_inner_texts())
    difference = np.array(Image.open(io.BytesIO(page.locator(".exhibit img").last.screenshot())).convert("RGB"))
    assert difference[2:-2, 2:-2, 0].std() > 5 and "of the pixels differ" in page.inner_text(".exhibit")
    taken = [f"{side.tokens[step]}[{side.pieces[step]}]" for side in (result.actual, result.expected)]
    assert page.locator("#token tr:has(td)").first.locator("td").all_text_contents()[::2] == taken


def test_each_token_of_a_pasted_reply_says_how_it_fits(show, tiny):
    stepper = od.Stepper(tiny, **F32).start(PROMPT)
    own = [stepper.step() for _ in range(2)]
    stepper.step(" blue")
    result = od.diagnose(tiny, PROMPT, reply=stepper.text, **F32)
    page = show(result)

    assert result.actual.tokens[:2] == tuple(one.token_id for one in own) and result.first_divergent_step == 2
    assert "The model prefers" in page.text_content("#token") and page.locator("button.parted.kl4").count() == 1
    page.click("[data-step='0']")
    assert "the model's likeliest token" in page.text_content("#token")


def test_the_page_of_check_lists_failures_first_and_links_them_to_their_finding(show, tiny, tmp_path):
    model = plants.edit_graph(tiny, tmp_path / "m", plants.behind_output(UP, plants.times(np.nan)))
    result = od.check_model(
        model, features=0, budget=600, skip=["prompt of", "text", "chat"], out=tmp_path / "out", **F32
    )
    page = show(result, check_page)

    assert page.text_content("h1").startswith("Faulty") and len(rows(page, "#conditions")) == len(result.conditions)
    assert rows(page, "#conditions")[0][2] == "failed: finding 1"
    target = page.locator(page.locator("#conditions a").first.get_attribute("href"))
    assert result.findings[0].finding.summary in target.inner_text() and "show.py" in target.inner_text()
