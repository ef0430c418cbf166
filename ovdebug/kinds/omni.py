"""`OmniPipeline` with Qwen3-Omni: a vision-language model, and a talker that speaks its reply."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ovdebug.checks.coverage import Coverage, NoOracle
from ovdebug.experiments.data import Call, Native, Setup
from ovdebug.graph.language import fed_length
from ovdebug.kinds.judge import BACKEND
from ovdebug.kinds.kind import FlagInputs, PipelineStep
from ovdebug.kinds.staged import sounds
from ovdebug.kinds.staged.data import CallState, Expected, Flow, Outcome
from ovdebug.kinds.staged.kind import Parts, by_position
from ovdebug.kinds.vision_language.kind import VisionLanguage
from ovdebug.kinds.vision_language.original import OriginalRun
from ovdebug.kinds.vision_language.requests import LANGUAGE, TAG, TEXT
from ovdebug.models.exports import Export
from ovdebug.models.pipelines import OMNI, VISION_LANGUAGE
from ovdebug.releases import genai
from ovdebug.runners.pipelines import building
from ovdebug.runners.pipelines.ends import Pass, of_model
from ovdebug.runners.pytorch.language import loading, trust
from ovdebug.runners.pytorch.parts import OriginalPart, array, tensors

_PROJECTIONS, _CODES, _TALKER = "talker_projections_model", "talker_text_embeddings_model", "talker_model"
_PREDICTOR, _WAVE = "code_predictor_model", "code2wav_model"
_SPEAKING = (_PROJECTIONS, _CODES, _TALKER, _PREDICTOR, _WAVE)
_SPEECH, _SPEECH_CONFIG = "talker_speech_config", "OmniTalkerSpeechConfig"
_ARGUMENTS = ("prompt", "images", "videos", "videos_metadata", "audios", "text_config", _SPEECH, "streamer")


@dataclass
class _Pipeline:
    """GenAI's `omni` behind the methods of a `VLMPipeline`. It keeps the `sound` of its last call.

    A talker needs paged attention in its thinker, and taps need SDPA. So where there is a `tapped` thinker, that
    gives the reply, and `omni` only speaks.
    """

    omni: Any
    tapped: Any = None
    sound: np.ndarray | None = None

    def get_tokenizer(self) -> Any:
        return (self.tapped or self.omni.get_vlm()).get_tokenizer()

    def get_generation_config(self) -> Any:
        return (self.tapped or self.omni.get_vlm()).get_generation_config()

    def generate(self, prompt: Any, **arguments: Any) -> Any:
        speech = arguments.pop(_SPEECH, None)
        result = self.tapped and self.tapped.generate(prompt, **arguments)
        media = {"images": arguments.pop("images", []), "streamer": arguments.pop("streamer", None)}
        config = arguments.pop("generation_config", None) or self.get_generation_config()
        config.update_generation_config(**arguments)
        if speech is None:  # An earlier turn of a conversation.
            speech = genai.OmniTalkerSpeechConfig()
            speech.return_audio = False
        if self.tapped and not speech.return_audio:
            return result
        if self.tapped and isinstance(prompt, str):
            media["streamer"] = None
        elif self.tapped:  # A conversation's pictures stay with the pipeline that was given them.
            prompt, media = TAG.sub("", prompt.get_messages()[-1]["content"]), {}
        spoken = self.omni.generate(prompt, text_config=config, talker_speech_config=speech, **media)
        waves = [one.data for one in spoken.speech_result.waveforms]
        self.sound = sounds.as_rows(waves) if speech.return_audio else None
        return result or spoken


class Omni(VisionLanguage):
    """A request is that of a `VLMPipeline`, with a `talker_speech_config`."""

    pipeline = OMNI
    steps: ClassVar = (
        *VisionLanguage.steps[:-1],
        PipelineStep("talker", models=(_PROJECTIONS, _CODES, _TALKER)),
        PipelineStep("code predictor", models=(_PREDICTOR,)),
        PipelineStep("code2wav", models=(_WAVE,)),
        VisionLanguage.steps[-1],
    )
    choosing: ClassVar = (_PREDICTOR,)

    def _ask(self, given: FlagInputs) -> list[Call]:
        return [call.changed(**{_SPEECH: Native(_SPEECH_CONFIG)}) for call in super()._ask(given)]

    def named(self, call: Call) -> Call:
        if call.method != "generate":
            raise ValueError("ovdebug does not replay its method")
        given = by_position(call, *_ARGUMENTS).arguments
        if any(given.get(key) for key in ("videos", "audios")):
            raise ValueError("it has a video or a sound")
        kept = {key: given.get(key) for key in ("prompt", "history", "images", "whole", "max_new_tokens")}
        kept |= {"generation_config": given.get("text_config", given.get("generation_config"))}
        return super().named(
            Call("generate").changed(**kept, **{_SPEECH: given.get(_SPEECH) or Native(_SPEECH_CONFIG)})
        )

    def plainly(self, request: Call, steps: int) -> Call:
        """The code predictor samples within its graph, with noise that any rounding changes wholly."""
        speech = request.arguments[_SPEECH].changed(cp_top_k=1)
        return super().plainly(request, steps).changed(**{_SPEECH: speech})

    def construct(self, folder: Path, device: str, properties: dict[str, Any]) -> Any:
        return _Pipeline(super().construct(folder, device, properties))

    def construct_tapped(self, folder: Path, export: Export, properties: dict[str, Any]) -> Any:
        def thinker(place: Path, options: Mapping[str, Any]) -> Any:
            return building.construct(genai.VLMPipeline, VISION_LANGUAGE, "CPU", place, options)

        plain = {key: value for key, value in properties.items() if key != "NUM_STREAMS"}
        omni = genai.OmniPipeline(thinker(export.loadable, plain), genai.Talker(folder, "CPU", **properties))
        return _Pipeline(omni, thinker(folder, plain | {BACKEND: "SDPA"}))

    def invoke(self, pipeline: Any, method: str, arguments: dict[str, Any], state: CallState) -> Outcome:
        return replace(super().invoke(pipeline, method, arguments, state), values=pipeline.sound)

    def captured(self, call: Call, result: Any) -> Outcome:
        waves = result.fields["speech_result"].fields["waveforms"]
        return replace(super().captured(call, result), values=sounds.as_rows(waves) if _speaks(call) else None)

    def is_empty(self, outcome: Outcome) -> bool:
        return not outcome.text or (outcome.values is not None and sounds.is_silent(outcome.values))

    def distance(self, ours: Outcome, theirs: Outcome) -> float:
        """The sound is sampled, so two that are right need have nothing in common."""
        return np.inf if _is_spoilt(ours, theirs) else super().distance(*map(_text_of, (ours, theirs)))

    def against(self, ours: Outcome, theirs: Outcome) -> str:
        if _is_spoilt(ours, theirs):
            return "a sound that is silent, or has NaN or Inf"
        return super().against(*map(_text_of, (ours, theirs))).replace("the same result", "the same text")

    def unjudged(self, request: Call, outcome: Outcome, export: Export) -> Iterator[Coverage]:
        yield from super().unjudged(request, outcome, export)
        if _speaks(request):
            yield Coverage.of("speech", NoOracle.SAMPLED_SPEECH)

    def gathered(self, flows: Sequence[Flow]) -> Flow:
        """The talker looks the reply's embeddings up again. Those passes are no steps of the reply."""
        passes = flows[-1].passes
        end = max((place for place, one in enumerate(passes) if one.model == LANGUAGE), default=len(passes))
        return replace(flows[-1], passes=[x for place, x in enumerate(passes) if place <= end or x.model != TEXT])

    def stage_of(self, model: str, name: str, number: int) -> str | None:
        return None if model in _SPEAKING else super().stage_of(model, name, number)

    def for_the_original(self, request: Call, own: Callable[[], Flow]) -> Call:
        """The original's talker gets the inputs that GenAI's has got."""
        spoken = [replace(one, outputs={}) for one in own().passes if one.model in _SPEAKING]
        return super().for_the_original(request, own).changed(spoken=spoken)

    def original(self, name: str, export: Export, setup: Setup, request: Call) -> tuple[Expected, Parts]:
        with loading(name) as options:
            import transformers

            kind = transformers.Qwen3OmniMoeForConditionalGeneration
            model = kind.from_pretrained(name, attn_implementation="eager", **options).eval()
            processor = transformers.AutoProcessor.from_pretrained(name, **trust())
        expected, parts = OriginalRun(model.thinker, processor, request).run()
        parts[LANGUAGE] = replace(parts[LANGUAGE], root=model)
        passes = [_with_text_positions(one) if one.model == LANGUAGE else one for one in expected.flow.passes]
        for label, part in _talking(model).items():
            fed, parts[label] = of_model(request.arguments["spoken"], label), part
            results: Iterator[Any] = part.replay(fed)
            passes += [
                replace(one, outputs={key: array(values) for key, values in result.items()})
                for one, result in zip(fed, results, strict=True)
            ]
        return replace(expected, flow=replace(expected.flow, passes=passes)), parts


def _with_text_positions(one: Pass) -> Pass:
    """The export takes each token's place in the sequence, before the three positions that are rotated by."""
    positions, length = one.inputs["position_ids"], one.inputs["attention_mask"].shape[1]
    places = np.arange(length - positions.shape[-1], length)[None, None]
    return replace(one, inputs=one.inputs | {"position_ids": np.concatenate([places, positions]).astype(np.int64)})


def _speaks(request: Call) -> bool:
    return bool(request.arguments[_SPEECH].fields.get("return_audio", True))


def _text_of(outcome: Outcome) -> Outcome:
    return replace(outcome, values=None)


def _is_spoilt(ours: Outcome, theirs: Outcome) -> bool:
    """Whether only our sound is no sound at all. An original makes none."""

    def is_bad(values: np.ndarray | None) -> bool:
        return values is not None and bool(values.size) and (sounds.is_silent(values) or not np.isfinite(values).all())

    return is_bad(ours.values) and not is_bad(theirs.values)


def _talking(model: Any) -> Parts:
    """Return the parts that speak. Each replay gives the outputs of its IR."""
    talker, predictor = model.talker, model.talker.code_predictor

    def each(root: Any, run: Callable[[Any], dict[str, Any]]) -> OriginalPart:
        return OriginalPart(root, lambda passes: (run(*tensors(one.inputs).values()) for one in passes))

    def states(decoder: Any, passes: Sequence[Pass]) -> Iterator[tuple[Pass, Any]]:
        cache = None
        for one in passes:
            fed = tensors({key: one.inputs[key] for key in ("inputs_embeds", "attention_mask", "position_ids")})
            result = decoder(**fed, past_key_values=None if fed_length(one.inputs) > 1 else cache, use_cache=True)
            cache = result.past_key_values
            yield one, result.last_hidden_state

    def talk(passes: Sequence[Pass]) -> Iterator[dict[str, Any]]:
        return ({"hidden_states": x, "logits": talker.codec_head(x)[:, -1:]} for _, x in states(talker.model, passes))

    def predict(passes: Sequence[Pass]) -> Iterator[dict[str, Any]]:
        for one, hidden in states(predictor.model, passes):
            step = int(one.inputs["step"].item())
            code = predictor.lm_head[step](hidden[:, -1:]).argmax(-1)
            yield {"code": code, "token_embed": predictor.model.codec_embedding[step](code)}

    def project(hidden: Any) -> dict[str, Any]:
        return {name: getattr(talker, name)(hidden) for name in ("text_projection", "hidden_projection")}

    return {
        _PROJECTIONS: each(talker, project),
        _CODES: each(table := talker.get_input_embeddings(), lambda ids: {"inputs_embeds": table(ids)}),
        _TALKER: OriginalPart(model, talk),
        _PREDICTOR: OriginalPart(model, predict),
        _WAVE: each(model.code2wav, lambda codes: {"waveform": model.code2wav(codes)}),
    }
