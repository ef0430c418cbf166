"""optimum-intel's `generate` is captured and judged. transformers says which replies are right."""

import pytest

import ovdebug as od
from tests import models, plants
from tests.models import F32, PROMPT

COUNT = 8
STORY = "Tell me a story about the sea, the ship and the storm."
UP = "model.layers.1.mlp.up_proj"


def load(export, **properties):
    from optimum.intel import OVModelForCausalLM

    return OVModelForCausalLM.from_pretrained(export, ov_config=properties)


def ask(model, tokenizer, prompts, /, side="left", opens=True, start="", longest=None, wraps=False, **settings):
    for _ in range(1 + wraps):
        turns = [[{"role": "user", "content": one}] for one in prompts]
        prompts = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=opens)
    cut = {"truncation": bool(longest), "max_length": longest}
    inputs = tokenizer([start + one for one in prompts], return_tensors="pt", padding=True, padding_side=side, **cut)
    made = model.generate(
        input_ids=inputs.input_ids, attention_mask=inputs.attention_mask, **{"max_new_tokens": COUNT} | settings
    )
    return made[:, inputs.input_ids.shape[1] :].tolist()


@pytest.mark.slow
def test_batches_beams_samples_and_penalties_are_healthy(tiny, original, tmp_path):
    with od.capture(tmp_path / "case"):
        model = load(tiny, **F32)
        got = ask(model, original.tokenizer, [STORY, PROMPT])
        ask(model, original.tokenizer, [PROMPT], num_beams=3)
        ask(model, original.tokenizer, [PROMPT], do_sample=True, temperature=0.7, top_p=0.9, num_return_sequences=2)
        ask(model, original.tokenizer, [STORY], repetition_penalty=1.4, no_repeat_ngram_size=2)
        stop = {"stop_strings": [original.tokenizer.decode(got[0][1:2])], "tokenizer": original.tokenizer}
        assert ask(model, original.tokenizer, [STORY, PROMPT], **stop)[0][2:] == [0] * (COUNT - 2)
    assert got == [original.reply(original.ids(one), COUNT) for one in (STORY, PROMPT)]
    result = od.diagnose(tmp_path / "case", reference=models.tiny(variant="original"))
    assert (result.verdict, result.calls_checked) == ("healthy", 5), result


def test_compressed_weights_at_the_default_precision_are_healthy(original, tmp_path):
    with od.capture(tmp_path / "case"):
        ask(load(models.tiny(variant="int8")), original.tokenizer, [STORY, PROMPT], max_new_tokens=30)
    assert od.diagnose(tmp_path / "case").healthy


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        ({"side": "right"}, "padded on the right"),
        ({"start": "<|start|>"}, "(BOS) is doubled"),
        ({"opens": False}, "add_generation_prompt"),
        ({"longest": 12}, "trunc"),
        ({"wraps": True}, "twice"),
        ({"max_new_tokens": None}, "max_new_tokens"),
    ],
    ids=["right padding", "a second BOS", "no generation prompt", "truncation", "two templates", "no length"],
)
def test_a_slip_is_the_applications(slip, words, tiny, original, tmp_path):
    with od.capture(tmp_path / "case"):
        ask(load(tiny, **F32), original.tokenizer, [STORY, PROMPT], **slip)
    top = (result := od.diagnose(tmp_path / "case")).findings[0]
    assert (top.origin, words in top.summary + top.advice, top.line[:16]) == (
        "application",
        True,
        "test_optimum.py:",
    ), result


def test_a_damaged_export_is_named(tiny, original, tmp_path):
    with od.capture(tmp_path / "case"):
        ask(load(plants.scaled(tiny, tmp_path / "damaged", UP, 5), **F32), original.tokenizer, [STORY, PROMPT])
    top = od.diagnose(tmp_path / "case", reference=tiny).findings[0]
    assert (top.cause, top.layer, top.confirmed) == ("layer", UP, True)


def test_a_stop_token_that_the_export_lacks_is_named(tiny, original, tmp_path):
    token = original.reply(original.ids(PROMPT), 3)[-1]
    checkpoint = plants.edit_json(
        models.tiny(variant="original"), tmp_path / "original", "generation_config.json", eos_token_id=[2, token]
    )
    with od.capture(tmp_path / "case"):
        assert len(ask(load(tiny, **F32), original.tokenizer, [PROMPT])[0]) == COUNT
    assert od.diagnose(tmp_path / "case", reference=checkpoint).findings[0].cause == "generation-config"
