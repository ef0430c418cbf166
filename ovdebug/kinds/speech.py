"""`WhisperPipeline`, against transformers' own transcription."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from ovdebug.checks.coverage import NoOracle
from ovdebug.experiments.data import Call, Native, Setup
from ovdebug.experiments.describing import Describer
from ovdebug.kinds import transcripts
from ovdebug.kinds.kind import FlagInputs, PipelineStep
from ovdebug.kinds.staged.data import CallState, Expected, Flow, Outcome, Span, Suspect
from ovdebug.kinds.staged.kind import Parts, SettingsFile, StagedKind, by_position, has_one_sequence, in_force
from ovdebug.kinds.symptoms import Broken
from ovdebug.models.exports import Export, read_json
from ovdebug.models.pipelines import SPEECH
from ovdebug.runners.fronts import in_genai_form
from ovdebug.runners.media import SAMPLE_RATE, as_sound
from ovdebug.runners.pipelines.ends import Pass, of_model
from ovdebug.runners.pipelines.replies import TokenCollector
from ovdebug.runners.pytorch.language import loading, trust
from ovdebug.runners.pytorch.parts import OriginalPart, array, calls_of, tensors

_ENCODER, _DECODER = "encoder_model", "decoder_model"
_GENERATION = "generation_config.json"
_FEATURES = ("feature_size", "sampling_rate", "hop_length", "n_fft", "chunk_length", "n_samples", "nb_max_frames")
_TOKENS = (
    *("decoder_start_token_id", "eos_token_id", "no_timestamps_token_id", "is_multilingual", "lang_to_id"),
    *("task_to_id", "suppress_tokens", "begin_suppress_tokens", "max_initial_timestamp_index"),
)
# transformers puts these before other windows than GenAI does, or has no such thing.
_UNFOLLOWED = ("initial_prompt", "hotwords", "word_timestamps")
# The start, the language, the task and "no timestamps" take positions of the decoder too.
_START_TOKENS = 4
# Resampling can take a sound a little beyond 1, but not this far.
_LOUDEST = 2


class Speech(StagedKind):
    """A request has the `samples` of a sound."""

    pipeline = SPEECH
    config = "WhisperGenerationConfig"
    decoder = _DECODER
    summed_tokens = 1501  # The times, from 0 to 30 s.
    takes = ("audio",)
    usage = "Give a sound with --audio."
    files = SettingsFile("preprocessor_config.json", _FEATURES), SettingsFile(_GENERATION, _TOKENS)
    steps: ClassVar = (
        PipelineStep("features", "the mel spectrogram"),
        PipelineStep("encoder", models=(_ENCODER,)),
        PipelineStep("tokens", "the tokens that are forced or chosen"),
        PipelineStep("decoder", models=(_DECODER,)),
        PipelineStep("transcript", "the windows, the text and its times"),
    )

    def _ask(self, given: FlagInputs) -> list[Call]:
        settings = in_genai_form(given.settings) | ({"max_new_tokens": given.steps} if given.steps else {})
        return [] if given.audio is None else [Call("generate", {"samples": as_sound(given.audio), **settings})]

    def named(self, call: Call) -> Call:
        if call.method != "generate":
            return by_position(call, "config")
        call = by_position(call, "raw_speech_input", "generation_config", "streamer")
        samples = np.array(
            call.arguments.get("raw_speech_input", call.arguments.get("samples", [])), np.float32
        ).reshape(-1)
        return call.changed(raw_speech_input=None, streamer=None, samples=samples)

    def plainly(self, request: Call, steps: int) -> Call:
        if isinstance(config := request.arguments.get("generation_config"), Native):
            kept = {key: value for key, value in config.fields.items() if key not in _UNFOLLOWED}
            request = request.changed(generation_config=replace(config, fields=kept))
        return request.changed(**dict.fromkeys(_UNFOLLOWED))

    def invoke(self, pipeline: Any, method: str, arguments: dict[str, Any], state: CallState) -> Outcome:
        samples, end = arguments.pop("samples").data.tolist(), pipeline.get_tokenizer().get_eos_token_id()
        collector = TokenCollector() if has_one_sequence(arguments, pipeline.get_generation_config()) else None
        result = pipeline.generate(samples, arguments.pop("generation_config", None), collector, **arguments)
        tokens = None if collector is None else [token for token in collector.tokens if token < end]
        return replace(self.captured(Call(method), Describer()(result)), tokens=tokens)

    def captured(self, call: Call, result: Any) -> Outcome:
        segments, words = (_spans(result.fields.get(key)) for key in ("chunks", "words"))
        times = None if segments is None else _times((one.start, one.end) for one in segments)
        language = result.fields.get("language")
        return Outcome(None, result.fields["texts"][0], None, times, None, segments, words, language)

    def broken(
        self, request: Call, outcome: Outcome, export: Export, unstopped: Callable[[int], str]
    ) -> Iterator[Broken]:
        language = (in_force(request).get("language") or outcome.language or "").strip("<|>")
        seconds = len(request.arguments["samples"]) / SAMPLE_RATE
        return transcripts.broken(replace(outcome, language=language), seconds, export.tokenizer.decode)

    def can_follow(self, request: Call) -> bool:
        """Times are tokens too, which a transcript leaves out."""
        is_short = len(request.arguments["samples"]) <= transcripts.WINDOW * SAMPLE_RATE
        return is_short and not any(map(in_force(request).get, ("return_timestamps", "word_timestamps")))

    def suppressed(self, export: Export, request: Call, step: int) -> list[int]:
        settings = (
            {} if "generation_config" in request.arguments else read_json(export.folder / _GENERATION)
        ) | in_force(request)
        return [*(settings.get("suppress_tokens") or ()), *((not step and settings.get("begin_suppress_tokens")) or ())]

    def assumed(self, request: Call) -> tuple[NoOracle, int] | None:
        return NoOracle.ASSUMED_RATE, 1

    def stage_of(self, model: str, name: str, number: int) -> str | None:
        if model == _ENCODER:
            return "transcript" if number else "features"
        return "tokens" if name in ("input_ids", "") else None

    def suspects(self, export: Export, setup: Setup, request: Call, files: Mapping[str, Any]) -> list[Suspect]:
        """A config that the script has made takes the place of the file."""
        found = super().suspects(export, setup, request, files)
        if not isinstance(config := request.arguments.get("generation_config"), Native):
            return found
        theirs = {key: value for key, value in files.get(_GENERATION, {}).items() if key in _TOKENS}
        return [one for one in found if one.file != _GENERATION] + [
            Suspect(key, config.fields[key], value, _GENERATION, "argument")
            for key, value in theirs.items()
            if value is not None and config.fields.get(key, value) != value
        ]

    def original(self, name: str, export: Export, setup: Setup, request: Call) -> tuple[Expected, Parts]:
        with loading(name) as options:
            import transformers

            kind = transformers.WhisperForConditionalGeneration
            model = kind.from_pretrained(name, attn_implementation="eager", **options).eval()
            processor = transformers.WhisperProcessor.from_pretrained(name, **trust())
        samples, settings, extractor = request.arguments["samples"], in_force(request), processor.feature_extractor
        is_long, passes = len(samples) > extractor.n_samples, list[Pass]()
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        features = extractor(
            samples, sampling_rate=SAMPLE_RATE, return_tensors="pt", return_attention_mask=True, **whole
        )

        def encoded(arguments: dict[str, Any], result: Any) -> None:
            one = Pass(_ENCODER, {"input_features": array(arguments["input_features"])}, {"": array(result[0])})
            # To tell the language, transformers encodes the first window once more than GenAI.
            earlier = of_model(passes, _ENCODER)
            if len(earlier) != 1 or not np.array_equal(
                earlier[0].inputs["input_features"], one.inputs["input_features"]
            ):
                passes.append(one)

        def decoded(arguments: dict[str, Any], result: Any) -> None:
            inputs = {"input_ids": array(arguments["decoder_input_ids"])}
            inputs["encoder_hidden_states"] = of_model(passes, _ENCODER)[-1].outputs[""]
            passes.append(Pass(_DECODER, inputs, {"logits": array(result.logits[:, -1:])}))

        def decode(again: Sequence[Pass]) -> Iterator[None]:
            cache = None
            for one in again:
                ids, states = tensors(one.inputs).values()
                given = {"decoder_input_ids": ids, "encoder_outputs": (states,), "past_key_values": cache}
                cache = model(**given, use_cache=True).past_key_values
                yield

        with calls_of(model.get_encoder(), encoded), calls_of(model, decoded):
            segments = model.generate(**features, **_arguments(model, settings, is_long))["segments"][0]
        end = processor.tokenizer.eos_token_id
        tokens = [token for segment in segments for token in segment["tokens"].tolist() if token < end]
        times = _times((float(one["start"]), float(one["end"])) for one in segments)
        outcome = Outcome(None, processor.decode(tokens), tokens, times if settings.get("return_timestamps") else None)
        if outcome.times is not None:
            # A segment that the model leaves open does not end with a time.
            first_time = model.generation_config.no_timestamps_token_id + 1
            ends = (float(one["end"]) if one["tokens"][-1] >= first_time else -1 for one in segments)
            outcome = replace(outcome, segments=[Span("", *one, []) for one in zip(outcome.times, ends, strict=True)])
        files = {self.files[0].name: extractor.to_dict(), _GENERATION: model.generation_config.to_dict()}
        encoder = OriginalPart(model.get_encoder(), lambda again: (encoder.root(**tensors(x.inputs)) for x in again))
        expected = Expected(Flow(passes, outcome), files, notes=_remarks(model, passes, samples, settings))
        return expected, {_ENCODER: encoder, _DECODER: OriginalPart(model, decode)}

    def prompt(self, request: Call) -> str:
        return f"({len(request.arguments['samples']) / SAMPLE_RATE:.1f} s of sound)"

    def pictures(self, request: Call, flow: Flow, files: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The features span 2 below their largest value, which is at most about 1.5."""
        if not (windows := of_model(flow.passes, _ENCODER)):
            return {}
        levels = np.nan_to_num(windows[0].inputs["input_features"][0, ::-1] + 1).clip(0, 2.5) / 2.5
        return {"The spectrogram of the first window": (levels[..., None] ** [0.8, 1.6, 3] * 255).astype(np.uint8)}


def _spans(listed: Sequence[Native] | None) -> list[Span] | None:
    every = None if listed is None else [one.fields for one in listed]
    return (
        None
        if every is None
        else [Span(x.get("text", x.get("word", "")), x["start_ts"], x["end_ts"], x.get("token_ids", [])) for x in every]
    )


def _times(spans: Iterator[tuple[float, float]]) -> list[float]:
    """A chunk that the model leaves open ends at -1 in GenAI, and with its window in transformers. So only starts."""
    return [round(start, 2) for start, _ in spans]


def _arguments(model: Any, settings: Mapping[str, Any], is_long: bool) -> dict[str, Any]:
    """Return those of transformers' `generate` that do what GenAI does with these settings."""
    arguments: dict[str, Any] = {"do_sample": False, "num_beams": 1, "return_segments": True}
    arguments["return_timestamps"] = is_long or bool(settings.get("return_timestamps"))
    if getattr(model.generation_config, "is_multilingual", False):
        arguments |= {"language": settings.get("language"), "task": settings.get("task") or "transcribe"}
    limit = settings.get("max_new_tokens") or model.config.max_target_positions
    return arguments | ({"max_new_tokens": limit} if limit < model.config.max_target_positions - _START_TOKENS else {})


def _remarks(model: Any, passes: Sequence[Pass], samples: np.ndarray, settings: Mapping[str, Any]) -> list[str]:
    """Both sides get the same sound and the same language, so no comparison can tell that those are wrong."""
    notes = []
    if (peak := float(np.abs(samples).max())) > _LOUDEST:
        notes.append(
            f"The samples reach {peak:,.0f}. Whisper takes them between -1 and 1: divide 16-bit ones by 32768."
        )
    if (told := settings.get("language")) and getattr(model.generation_config, "is_multilingual", False):
        heard = int(model.detect_language(**tensors(passes[0].inputs))[0])
        name = next(name for name, token in model.generation_config.lang_to_id.items() if token == heard)
        if name.strip("<|>") != told.strip("<|>"):
            notes.append(f"You give the language {told}, but the original model hears {name}.")
    return notes
