"""Replies that were made elsewhere: as text, as a server's JSON, and in Model Server's log."""

import json

import pytest

import ovdebug as od
from ovdebug.subjects.server import read_graph
from tests import models
from tests.commands import assert_refused, ovdebug, strict_json
from tests.misgiven import Maker
from tests.models import F32, PROMPT

COUNT = 24
STORY = "Tell me a story about the sea, the ship and the storm."
SAMPLED = {"do_sample": True, "temperature": 0.8, "top_k": 20}
FAULTS = [
    *("no template", "template twice", "lost system message", "lost turn", "missing BOS", "doubled BOS"),
    *("end cut off", "start cut off", "penalty", "chat left open", "state not reset", "NaN"),
]
GRAPH = """
input_stream: "HTTP_REQUEST_PAYLOAD:input"
node: {
  calculator: "HttpLLMCalculator"
  node_options: {
    [type.googleapis.com / mediapipe.LLMCalculatorOptions]: {
      models_path: "./",  # Beside this file.
      plugin_config: '{"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}',
      enable_prefix_caching: true
      max_num_batched_tokens: 16,
      device: "CPU"
    }
  }
}
"""


@pytest.fixture(scope="module")
def maker(tiny):
    return Maker(tiny, COUNT, F32)


@pytest.fixture(scope="module")
def real(smollm):
    return Maker(smollm, COUNT, {})


@pytest.fixture(scope="module")
def faults(maker):
    return maker.faults(STORY, "Be brief.", PROMPT)


def exchange(prompt, reply, finish="length", **settings):
    request = {"model": "m", "messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": COUNT}
    choice = {"index": 0, "finish_reason": finish, "message": {"role": "assistant", "content": reply}}
    return {"request": request | settings, "response": {"choices": [choice]}}


def log_line(thread, message):
    return f"[2026-03-01 09:30:00.123][{thread}][llm_calculator][debug][servable.cpp:12] {message}\r\n"


@pytest.mark.slow
def test_a_reply_of_transformers_is_healthy_from_a_file_as_windows_saves_it(tiny, original, tmp_path):
    text = original.tokenizer.decode(original.reply(original.ids(PROMPT), COUNT), skip_special_tokens=True)
    (tmp_path / "reply.txt").write_text(f"{text}\n\n", "utf-8-sig", newline="\r\n")
    done = ovdebug("diagnose", tiny, "-p", PROMPT, "--reply-file", tmp_path / "reply.txt", "--json")
    assert (done.returncode, strict_json(done)["verdict"]) == (0, "healthy"), done.stdout


@pytest.mark.parametrize("variant", ["fp32", "int8"])
def test_replies_at_the_default_precision_are_healthy(variant):
    making = Maker(models.tiny(variant=variant), COUNT, {})
    result = od.diagnose(making.model, models.CORPUS, reply=[making.reply(making.rendered(x)) for x in models.CORPUS])
    assert (result.verdict, result.calls_checked) == ("healthy", 3), result


def test_samples_whose_text_hides_their_tokens_are_not_blamed(tiny, maker):
    replies = [maker.reply(maker.rendered(one), **SAMPLED) for one in models.CORPUS]
    assert "\ufffd" in replies[0]
    assert od.diagnose(tiny, models.CORPUS, reply=replies, generation=SAMPLED).verdict != "faulty"


@pytest.mark.parametrize("name", FAULTS)
def test_a_known_fault_is_named(name, tiny, faults):
    result = od.diagnose(tiny, **faults[name].arguments)
    top = result.findings[0]
    assert (faults[name].words in top.summary, top.setting, top.confirmed) == (True, faults[name].setting, True), result


@pytest.mark.slow
def test_a_reply_that_nothing_explains_is_unknown_at_its_token(real):
    start = real.tokens(real.encode(real.rendered("Hi")))[:5]
    result = od.diagnose(real.model, "Hi", reply=f"{real.tokenizer.decode(start)} zebra quantum", max_new_tokens=1)
    assert (result.verdict, result.findings[0].cause, result.first_divergent_step) == ("faulty", "unknown", 5), result


@pytest.mark.slow
def test_a_sampled_reply_passes_with_its_settings_only(real):
    hot = SAMPLED | {"temperature": 1.5}
    reply = real.reply(real.rendered("Hi"), **hot, min_new_tokens=COUNT)
    assert od.diagnose(real.model, "Hi", reply=reply, generation=hot, max_new_tokens=1).healthy
    assert (
        od.diagnose(real.model, "Hi", reply=reply, generation=hot | {"top_k": 2}, max_new_tokens=1).verdict == "faulty"
    )


@pytest.mark.slow
def test_an_empty_reply_is_explained_too(real):
    prompt = "Why do people care about the Sahara?"
    assert real.reply(prompt) == ""
    assert "template was not applied" in od.diagnose(real.model, prompt, reply="", max_new_tokens=1).findings[0].summary


@pytest.mark.slow
def test_a_known_precision_tightens_the_limit(real):
    prompt, start = "Explain bees to a child.", "Bees are tiny creatures that live in the"
    logits = od.Stepper(real.model, **F32).start(real.encode(real.rendered(prompt) + start)).step().logits.ravel()
    assert 0.1 < logits.max() - logits[real.encode(" ground")[0]] < 0.4
    asked = {"prompt": prompt, "reply": f"{start} ground", "max_new_tokens": 1}
    assert od.diagnose(real.model, **asked).healthy
    assert od.diagnose(real.model, **asked, **F32, KV_CACHE_PRECISION="f32").verdict == "faulty"


def test_json_lines_name_the_first_wrong_request(tiny, maker, faults, tmp_path):
    items = [
        exchange(PROMPT, maker.reply(maker.rendered(PROMPT))),
        exchange(STORY, faults["template twice"].arguments["reply"]),
    ]
    (tmp_path / "calls.jsonl").write_text("\n".join(map(json.dumps, items)))
    assert od.diagnose(tmp_path / "calls.jsonl", moved_model=tiny, call=0).healthy
    top = od.diagnose(tmp_path / "calls.jsonl", moved_model=tiny).findings[0]
    assert (top.call, "applied twice" in top.summary) == (1, True)


@pytest.mark.slow
def test_a_reply_that_the_server_ends_where_the_model_goes_on(real, tmp_path):
    start = real.reply(real.rendered(PROMPT), max_new_tokens=5)
    (tmp_path / "one.json").write_text(json.dumps(exchange(PROMPT, start, "stop")))
    assert "where the model goes on" in od.diagnose(tmp_path / "one.json", moved_model=real.model).findings[0].summary


@pytest.mark.slow
def test_a_log_is_read_and_its_requests_are_replayed_with_the_graphs_scheduler(tiny, maker, faults, tmp_path):
    (served := models.copy_of(tiny, tmp_path / "served")).joinpath("graph.pbtxt").write_text(GRAPH)
    setup, lacking = read_graph(served / "graph.pbtxt")
    scheduler = setup.properties["scheduler_config"].fields
    assert (scheduler["enable_prefix_caching"], scheduler["max_num_batched_tokens"], lacking) == (True, 16, [])

    def log(second):
        whole, streamed = exchange(PROMPT, maker.reply(maker.rendered(PROMPT))), exchange(STORY, "", stream=True)
        parts = [{"choices": [{"index": 0, "delta": {"content": one}}]} for one in (second[:4], second[4:])]
        lines = [
            log_line(1, "Server started"),
            log_line(7, f"Request body: {json.dumps(whole['request'], indent=2)}"),
            log_line(8, f"Request body: {json.dumps(streamed['request'])}"),
            log_line(9, f"Generated subsequent streaming response: data: {json.dumps(parts[0])}\n"),
            log_line(7, f"Complete unary response: {json.dumps(whole['response'])}"),
            log_line(9, f"Generated complete streaming response: data: {json.dumps(parts[1])}\n\ndata: [DONE]\n"),
        ]
        (tmp_path / "ovms.log").write_text("".join(lines))
        return od.diagnose(tmp_path / "ovms.log", moved_model=served)

    result = log(maker.reply(maker.rendered(STORY)))
    assert (result.verdict, result.calls_checked) == ("healthy", 2), result
    top = log(faults["no template"].arguments["reply"]).findings[0]
    assert (top.call, "not applied" in top.summary) == (1, True)


def test_what_a_log_cuts_off_and_another_models_requests_are_neither_blamed_nor_passed(tiny, maker, tmp_path):
    reply = maker.reply(maker.rendered(PROMPT))
    ours, theirs = exchange(PROMPT, reply, model=tiny.name, stream=True), exchange(PROMPT, "Other.", model="other")
    part = {"choices": [{"index": 0, "delta": {"content": reply[:4]}}], "error": None}
    lines = [
        log_line(1, f"Request body: {json.dumps(theirs['request'])}"),
        log_line(1, f"Complete unary response: {json.dumps(theirs['response'])}"),
        log_line(2, f"Request body: {json.dumps(theirs['request'])[:40]}"),
        log_line(3, f"Request body: {json.dumps(ours['request'])}"),
        log_line(3, f"Generated subsequent streaming response: data: {json.dumps(part)}"),
    ]
    (tmp_path / "ovms.log").write_text("".join(lines))
    result = od.diagnose(tmp_path / "ovms.log", moved_model=tiny)
    assert (result.verdict, {one.call for one in result.coverage if one.is_gap}) == ("incomplete", {0, 1}), result


def test_a_reply_past_its_limit_is_a_finding(tiny, maker):
    result = od.diagnose(tiny, PROMPT, reply=maker.reply(maker.rendered(PROMPT)), generation={"max_new_tokens": 3})
    assert result.findings[0].setting == "max_new_tokens"


def test_a_request_that_cannot_be_judged_is_no_pass(tiny, maker, tmp_path):
    good = exchange(PROMPT, maker.reply(maker.rendered(PROMPT)))
    (tmp_path / "calls.json").write_text(json.dumps([good, good | {"response": {"error": "busy"}}]))
    assert od.diagnose(tmp_path / "calls.json", moved_model=tiny).verdict == "incomplete"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"request": {"messages": [', "neither a model"),
        ('{"messages": []}', "does not hold requests"),
        ('{"request": {"prompt": "Hi"}, "response": {}}', "'choices' is missing"),
        (log_line(1, "Server started"), "--log_level DEBUG"),
    ],
)
def test_a_file_that_is_no_transcript_is_refused(content, words, tiny, tmp_path):
    (tmp_path / "bad.txt").write_text(content)
    with pytest.raises(od.OvdebugError, match=words) as raised:
        od.diagnose(tmp_path / "bad.txt", moved_model=tiny)
    assert "bad.txt" in str(raised.value)


def test_each_reply_needs_its_prompt(tiny):
    assert_refused(ovdebug("diagnose", tiny, "--reply", "Blue."), "0 prompts", "-p")
