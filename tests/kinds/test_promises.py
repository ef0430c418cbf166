"""What needs no model: grammars, parsers, streamed text, Whisper's words, and the files that a script has read."""

import json

import numpy as np
import openvino as ov
import openvino_genai as genai
import pytest

from ovdebug.cases.folder import Entry
from ovdebug.cases.media import MediaFiles
from ovdebug.diagnosis.calls import media
from ovdebug.experiments.data import Native
from ovdebug.experiments.describing import Describer
from ovdebug.kinds import delivery, transcripts
from ovdebug.kinds.staged.data import Outcome, Span
from ovdebug.kinds.symptoms import Broken, Promise
from ovdebug.kinds.text import grammar
from ovdebug.models.pipelines import SPEECH, VISION_LANGUAGE
from ovdebug.report.findings.promises import promise_words
from tests import staged_models

Parts = genai.StructuredOutputConfig
PERSON = {"type": "object", "properties": {"age": {"type": "integer", "maximum": 99}}, "required": ["age", "name"]}
SUMS = r"""root ::= sum "\n"  # one line
sum ::= [0-9]{1, 2} | "\"é\"" | "(" sum ("+" sum)* ")" """
CALLS = Parts.TriggeredTags(["<f"], [Parts.Tag("<f>", Parts.JSONSchema(json.dumps(PERSON)), "</f>")])


@pytest.mark.parametrize(
    ("config", "text", "is_whole", "why"),
    [
        (Parts(regex="[a-c]+[0-9]"), "abc7", True, None),
        (Parts(regex="[a-c]+[0-9]"), "abc", False, None),
        (Parts(regex="[a-c]+[0-9]"), "abc", True, "no such text"),
        (Parts(regex="[a-c]+[0-9]"), "abx", False, "no such text"),
        (Parts(structural_tags_config=Parts.ConstString("a.") + Parts.Regex("b|c")), "a.c", True, None),
        (Parts(structural_tags_config=Parts.ConstString("a.") + Parts.Regex("b|c")), "axc", True, "no such text"),
        (Parts(json_schema=json.dumps(PERSON)), '{"age": 7, "name": "a"}', True, None),
        (Parts(json_schema=json.dumps(PERSON)), '{"age": 7, "name": "a, {b', False, None),
        (Parts(json_schema=json.dumps(PERSON)), '{"age": 107, "na', False, "at $.age, 107 is greater"),
        (Parts(json_schema=json.dumps(PERSON)), '{"age": 7}', True, "'name' is a required"),
        (Parts(json_schema=json.dumps(PERSON)), "{age: 7}", True, "not JSON"),
        (Parts(json_schema=json.dumps(PERSON)), "Well", False, "not the start"),
        (Parts(grammar=SUMS), '(1+(20+"é"))\n', True, None),
        (Parts(grammar=SUMS), "(1+(2", False, None),
        (Parts(grammar=SUMS), "(1+2))", False, "no such text"),
        (Parts(structural_tags_config=CALLS), 'Hi <f>{"age": 7, "name": ["}"]}</f> and <f>{"ag', False, None),
        (Parts(structural_tags_config=CALLS), 'Hi <f>{"age": 7}</f>', True, "'name' is a required"),
        (Parts(structural_tags_config=CALLS), "Hi <f!", True, "no such text"),
    ],
)
def test_a_text_or_its_start_is_held_to_its_grammar(config, text, is_whole, why):
    found = grammar.violation(Describer()(config), text, is_whole)
    assert found is None if why is None else why in found


def test_a_schema_that_refers_to_another_document_is_not_fetched():
    with pytest.raises(grammar.UnknownGrammar, match="another document"):
        grammar.violation(Native("", {"json_schema": json.dumps({"$ref": "other.json"})}), "1", True)


def delivered(text, **entry):
    found = delivery.check(
        Entry(0, "generate", {"streamer": Native("", entry.pop("ending", {}))}, **entry), text, 0, str
    )
    return [promise_words(one).summary for one in found if isinstance(one, Broken)]


@pytest.mark.parametrize(
    ("name", "options", "text"),
    [
        ("ReasoningParser", {}, "a<think>b</think>c"),
        ("ReasoningParser", {"keep_original_content": False}, "a<think>b</think>c"),
        ("DeepSeekR1ReasoningParser", {}, "b</think>c"),
        ("Llama3JsonToolParser", {}, 'Sure: {"name": "tide", "parameters": {"day": 3}}'),
        ("Llama3PythonicToolParser", {}, '[tide(port="Brest")]'),
    ],
)
def test_what_genais_own_parser_gives_passes_and_an_empty_message_does_not(name, options, text):
    getattr(genai, name)(**options).parse(message := {"content": text})
    right, wrong = (Native("DecodedResults", {"parsed": [one]}) for one in (message, {"content": text}))
    assert len(message) > 1
    assert delivered(text, parsers=[Native(name, options)], result=right) == []
    assert len(delivered(text, parsers=[Native(name, options)], result=wrong)) == 1


def test_the_pythonic_parser_drops_an_argument_that_is_a_number():
    """A fault of GenAI 2026.4.1 itself."""
    genai.Llama3PythonicToolParser().parse(message := {"content": '[tide(port="Brest", days=3)]'})
    result, parsers = Native("DecodedResults", {"parsed": [message]}), [Native("Llama3PythonicToolParser")]
    assert delivered(message["content"], parsers=parsers, result=result) == ["the parser gives a wrong tool_calls"]


def test_a_streamer_gets_the_whole_reply_unless_it_ends_it():
    assert (
        delivered("the sea", streamed="the sea")
        == delivered("the sea", streamed="the", ending={"status": "STOP"})
        == []
    )
    assert delivered("the sea", streamed="the") == delivered("the sea", streamed="thesea") != []


def spans(*parts):
    return [Span(text, start, start + 1, [*map(ord, text)]) for text, start in parts]


@pytest.mark.parametrize(
    ("outcome", "promise"),
    [
        (Outcome(text=" a b.", words=spans((" a", 0), (" b.", 1)), segments=spans((" a b.", 0))), None),
        (Outcome(text="你好。", words=spans(("你", 0), ("好。", 1)), language="zh"), None),
        (Outcome(text="你好。", words=spans(("你好。", 0)), language="zh"), Promise.WORD_SPLIT),
        (Outcome(text=" a b", words=spans((" a b", 0)), language="en"), Promise.WORD_SPLIT),
        (Outcome(text=" a b", words=spans((" a", 0))), Promise.WORDS),
        (Outcome(text=" a b", segments=spans((" a", 0), (" a", 1))), Promise.SEGMENTS),
        (Outcome(text=" a b", segments=spans((" a", 31), (" b", 1))), Promise.TIMES),
    ],
)
def test_segments_and_words_are_held_to_the_transcript(outcome, promise):
    found = [*transcripts.broken(outcome, 40, lambda tokens: "".join(map(chr, tokens)))]
    assert [one.promise for one in found] == [promise] * bool(promise)
    assert all(promise_words(one).evidence for one in found)


def of_files(kind, given):
    files = MediaFiles().compared(kind, [given])
    return len(files), [one.summary for one in media.ask(Entry(0, "generate", {}, files=files))]


def test_a_picture_is_held_to_a_file_that_the_caller_only_names(tmp_path):
    from PIL import Image

    Image.fromarray(pixels := staged_models.picture()).save(path := tmp_path / "photo.png")
    halved = np.array(Image.open(path).resize((64, 48)))
    rgb, bgr, other = (ov.Tensor(one[None].copy()) for one in (pixels, halved[..., ::-1], 255 - pixels))
    assert [of_files(VISION_LANGUAGE, one) for one in (rgb, other)] == [(1, []), (0, [])]
    assert of_files(VISION_LANGUAGE, ov.Tensor(pixels[:, 15:105].copy())) == (1, [])
    assert of_files(VISION_LANGUAGE, [bgr]) == (1, ["the picture is given as BGR, with red and blue swapped"])


def test_a_sound_is_held_to_its_file(tmp_path):
    import soundfile
    import soxr

    samples, rate = soundfile.read(path := staged_models.speech(tmp_path / "speech.wav"))
    assert of_files(SPEECH, soxr.resample(samples, rate, 16_000).tolist()) == (1, [])
    assert of_files(SPEECH, samples.tolist()) == (1, [f"the sound has {rate:,} samples a second, not 16,000"])
    assert of_files(SPEECH, samples[: 2 * rate].tolist()) == of_files(SPEECH, samples.tolist())
    path.unlink()
    assert of_files(SPEECH, samples.tolist()) == (0, [])
