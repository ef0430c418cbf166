"""`Text2SpeechPipeline` with SpeechT5, against transformers' own speech, with the same dropout."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar
from unittest.mock import patch

import numpy as np
import openvino as ov

from ovdebug.errors import require_hf
from ovdebug.experiments.data import Call, Native, Setup
from ovdebug.experiments.describing import Describer
from ovdebug.kinds.kind import FlagInputs, PipelineStep
from ovdebug.kinds.staged import sounds
from ovdebug.kinds.staged.data import CallState, Expected, Flow, Outcome, Suspect
from ovdebug.kinds.staged.kind import Parts, SettingsFile, StagedKind, by_position
from ovdebug.models.exports import Export, read_json
from ovdebug.models.pipelines import SPEAKING
from ovdebug.runners.devices import FULL_PRECISION
from ovdebug.runners.pipelines.dropout import fixed_draws
from ovdebug.runners.pipelines.ends import Pass, of_model
from ovdebug.runners.pytorch.language import loading, trust
from ovdebug.runners.pytorch.parts import OriginalPart, array, calls_of, tensors

_ENCODER, _DECODER, _POSTNET, _VOCODER = "encoder_model", "decoder_model", "postnet", "vocoder"
_CONFIG, _GENERATION = "config.json", "generation_config.json"
# The settings that end the speech, with the defaults of both GenAI and transformers.
_ENDING = {"threshold": 0.5, "minlenratio": 0.0, "maxlenratio": 20.0}
_SPEAKER = "speaker_embedding"


class Speaking(StagedKind):
    """A request has `texts`, and may have a `speaker_embedding`."""

    pipeline = SPEAKING
    config = "SpeechGenerationConfig"
    accumulates = True
    is_random = True
    takes = ("prompts",)
    usage = "Give the text to speak with -p."
    files = SettingsFile(_CONFIG, ("reduction_factor", "num_mel_bins")), SettingsFile(_GENERATION, (*_ENDING,))
    steps: ClassVar = (
        PipelineStep("tokens", "the ids of the text"),
        PipelineStep("encoder", models=(_ENCODER,)),
        PipelineStep("frames", "what the decoder gets at each step, and where it stops"),
        PipelineStep("decoder", models=(_DECODER,)),
        PipelineStep("postnet", models=(_POSTNET,)),
        PipelineStep("vocoder", models=(_VOCODER,)),
        PipelineStep("sound", "the sound"),
    )

    def _ask(self, given: FlagInputs) -> list[Call]:
        return [Call("generate", {"texts": [prompt], **given.settings}) for prompt in given.prompts]

    def named(self, call: Call) -> Call:
        if call.method != "generate":
            return by_position(call, "config")
        call = by_position(call, "texts", _SPEAKER)
        texts = call.arguments.get("texts", call.arguments.get("text"))
        texts = [texts] if isinstance(texts, str) else texts
        if not (isinstance(texts, list) and texts and all(isinstance(text, str) for text in texts)):
            raise ValueError("it has no texts")
        return call.changed(text=None, texts=texts)

    def requests(self, calls: Sequence[Call], outcomes: Sequence[Outcome]) -> list[Call]:
        """`generate` takes no config, so that of the pipeline becomes its keywords."""
        found = []
        for request in super().requests(calls, outcomes):
            config = request.arguments.get("generation_config")
            own = {key: config.fields[key] for key in _ENDING} if isinstance(config, Native) else {}
            found.append(Call("generate", own | request.changed(generation_config=None).arguments))
        return found

    def alone(self, request: Call) -> list[Call]:
        return [request.changed(texts=[text]) for text in request.arguments["texts"]]

    def gathered(self, flows: Sequence[Flow]) -> Flow:
        return Flow.joined(flows, sounds.as_rows)

    def invoke(self, pipeline: Any, method: str, arguments: dict[str, Any], state: CallState) -> Outcome:
        result = pipeline.generate(arguments.pop("texts"), arguments.pop(_SPEAKER, None), **arguments)
        return self.captured(Call(method), Describer()(result))

    def captured(self, call: Call, result: Any) -> Outcome:
        return Outcome(sounds.as_rows(result.fields["speeches"]))

    def is_empty(self, outcome: Outcome) -> bool:
        return sounds.is_silent(outcome.values)

    def stage_of(self, model: str, name: str, number: int) -> str | None:
        return {_ENCODER: "tokens", _VOCODER: "sound"}.get(model, "frames")

    def files_of(self, folder: Path) -> dict[str, dict[str, Any]]:
        files = super().files_of(folder)
        return files | {_GENERATION: _ENDING | files.get(_GENERATION, {})}

    def suspects(self, export: Export, setup: Setup, request: Call, files: Mapping[str, Any]) -> list[Suspect]:
        """A setting that the file lacks has its default."""
        found = super().suspects(export, setup, request, files)
        return [one for one in found if one.ours is not None or _ENDING.get(one.setting) != one.theirs]

    def for_the_original(self, request: Call, own: Callable[[], Flow]) -> Call:
        """GenAI has a speaker of its own for a call that gives none."""
        if _SPEAKER in request.arguments or not (fed := of_model(own().passes, _DECODER)):
            return request
        return request.changed(**{_SPEAKER: fed[0].inputs["speaker_embeddings"]})

    def original(self, name: str, export: Export, setup: Setup, request: Call) -> tuple[Expected, Parts]:
        with loading(name) as options:
            import transformers

            model = transformers.SpeechT5ForTextToSpeech.from_pretrained(name, **options).eval()
            if read_json(export.folder / "tokenizer_config.json").get("tokenizer_class") == "SpeechT5Tokenizer":
                require_hf(f"The tokenizer of {name}", "sentencepiece")
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **trust())
            # The vocoder is a model of its own, and an export does not say which it was.
            folder = Path(name, _VOCODER)
            vocoder = (
                transformers.SpeechT5HifiGan.from_pretrained(folder, **options).eval() if folder.is_dir() else None
            )
        own = {key: getattr(model.generation_config, key, value) for key, value in _ENDING.items()}
        ending = {key: request.arguments.get(key, value) for key, value in own.items()}
        speaker = request.arguments.get(_SPEAKER, np.zeros((1, model.config.speaker_embedding_dim), np.float32))
        _fix_dropout(model.speecht5.decoder.prenet)
        vocode = _exported_vocoder(export) if vocoder is None else lambda x: array(vocoder(**tensors(x)))
        flows = []
        for text in request.arguments["texts"]:
            passes = _passes(model, np.array([tokenizer(text).input_ids]), speaker, ending)
            sound = vocode(fed := {"spectrogram": passes[-1].outputs["postnet_spectrogram"]})
            passes.append(Pass(_VOCODER, fed, {} if vocoder is None else {"waveform": sound}))
            flows.append(Flow(passes, Outcome(sound)))
        files = {_CONFIG: model.config.to_dict(), _GENERATION: own}
        return Expected(self.gathered(flows), files), _parts(model, vocoder)

    def distance(self, ours: Outcome, theirs: Outcome) -> float:
        if ours.values is None or theirs.values is None:
            return super().distance(ours, theirs)
        return sounds.distance(ours.values, theirs.values)

    def against(self, ours: Outcome, theirs: Outcome) -> str:
        if ours.values is None or theirs.values is None or not self.distance(ours, theirs):
            return super().against(ours, theirs)
        return sounds.difference(ours.values, theirs.values)

    def prompt(self, request: Call) -> str:
        return str(request.arguments["texts"][0])


def _fix_dropout(prenet: Any) -> None:
    """Have it keep the units that the export's copy keeps."""
    original = prenet.forward

    def draw(like: Any, p: float) -> Any:
        return tensors({"": fixed_draws(like.shape[-1]) < p})[""].to(like.dtype).expand_as(like)

    def forward(input_values: Any, speaker_embeddings: Any = None) -> Any:
        with patch("torch.bernoulli", draw):
            return original(input_values, speaker_embeddings)

    prenet.forward = forward


def _exported_vocoder(export: Export) -> Callable[[dict[str, np.ndarray]], np.ndarray]:
    compiled = ov.Core().compile_model(export.folder / f"openvino_{_VOCODER}.xml", "CPU", FULL_PRECISION)
    return lambda inputs: compiled(inputs)[0].copy()


def _passes(model: Any, ids: np.ndarray, speaker: np.ndarray, ending: Mapping[str, float]) -> list[Pass]:
    """Let transformers speak, and return what the export's first three models should get and give."""
    passes, head = list[Pass](), model.speech_decoder_postnet
    encoded = {"encoder_attention_mask": np.ones_like(ids)}
    shape = 1, model.config.reduction_factor, model.config.num_mel_bins

    def on_encoder(_: dict[str, Any], result: Any) -> None:
        passes.append(Pass(_ENCODER, {"input_ids": ids}, {"last_hidden_state": array(result[0]), **encoded}))
        encoded["encoder_hidden_states"] = passes[-1].outputs["last_hidden_state"]

    def on_prenet(arguments: dict[str, Any], _: Any) -> None:
        fed = {"inputs_embeds": array(arguments["input_values"]), "speaker_embeddings": speaker}
        passes.append(Pass(_DECODER, fed | encoded))

    def on_frames(_: dict[str, Any], result: Any) -> None:
        spectrum = array(result).reshape(shape)
        sequence = np.concatenate([passes[-1].inputs["inputs_embeds"], spectrum[:, -1:]], axis=1)
        passes[-1].outputs.update(output_sequence_out=sequence, spectrum=spectrum)

    def on_stop(_: dict[str, Any], result: Any) -> None:
        passes[-1].outputs["prob"] = array(result.sigmoid())

    watched = (model.speecht5.encoder, model.speecht5.decoder.prenet, head.feat_out, head.prob_out)
    given = tensors({"input_ids": ids, "speaker_embeddings": speaker, "attention_mask": np.ones_like(ids)})
    with ExitStack() as stack:
        for module, seen in zip(watched, (on_encoder, on_prenet, on_frames, on_stop), strict=True):
            stack.enter_context(calls_of(module, seen))
        refined = array(model.generate_speech(**given, **ending))[None]
    raw = np.stack([one.outputs["spectrum"] for one in of_model(passes, _DECODER)])
    return [*passes, Pass(_POSTNET, {"raw_spectrogram": raw}, {"postnet_spectrogram": refined})]


def _parts(model: Any, vocoder: Any) -> Parts:
    encoder, decoder, head = model.speecht5.encoder, model.speecht5.decoder, model.speech_decoder_postnet

    def encode(passes: Sequence[Pass]) -> Iterator[Any]:
        return (encoder(*tensors(one.inputs).values()) for one in passes)

    def decode(passes: Sequence[Pass]) -> Iterator[Any]:
        cache = None
        for fed in (tensors(one.inputs) for one in passes):
            states = decoder.prenet(fed.pop("inputs_embeds"), fed.pop("speaker_embeddings"))[:, -1:]
            result = decoder.wrapped_decoder(states, **fed, past_key_values=cache, use_cache=True)
            cache, last = result.past_key_values, result.last_hidden_state.squeeze(1)
            yield head.feat_out(last), head.prob_out(last)

    def refine(passes: Sequence[Pass]) -> Iterator[Any]:
        return (head.postnet(tensors(one.inputs)["raw_spectrogram"].transpose(0, 1).flatten(1, 2)) for one in passes)

    parts = {_ENCODER: OriginalPart(encoder, encode), _DECODER: OriginalPart(model, decode)}
    parts[_POSTNET] = OriginalPart(model, refine)
    if vocoder is not None:
        parts[_VOCODER] = OriginalPart(vocoder, lambda passes: (vocoder(**tensors(one.inputs)) for one in passes))
    return parts
