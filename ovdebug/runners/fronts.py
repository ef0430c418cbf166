"""What stands before the decoder of a vision-language model or of Whisper, for the stepper.

GenAI's own pipeline makes the first step's inputs, on the CPU. The later ones follow from its second step.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ovdebug.errors import OvdebugError, native_reason
from ovdebug.graph.language import fed_length
from ovdebug.models.exports import Export, part_name, read_json
from ovdebug.models.pipelines import DECODER_IR, EMBEDDINGS_IR, LANGUAGE_IR, SPEECH, VISION_LANGUAGE, pipeline_of
from ovdebug.releases import genai
from ovdebug.runners.devices import FULL_PRECISION, Properties, compile_model, has_taps, is_cpu, is_npu
from ovdebug.runners.media import as_image, as_sound
from ovdebug.runners.pipelines.ends import Ends, Pass, of_model
from ovdebug.runners.prompts import check_prompt
from ovdebug.tensors.convert import to_tensor
from ovdebug.text import listing
from ovdebug.tokens.logits import best_token

Feed = dict[str, np.ndarray]


class Front(ABC):
    """`ids` are those of the last prompt."""

    kind: ClassVar[str]
    decoder: ClassVar[str]
    note: ClassVar[str]

    def __init__(self, export: Export, device: str, properties: Properties) -> None:
        if is_npu(device) or not has_taps("CPU"):
            raise OvdebugError(
                f"Stepping a {self.kind} needs the CPU or a GPU, and OpenVINO 2026.2 or later. Use `ovdebug diagnose`."
            )
        self._export = export
        self._properties = dict(properties if is_cpu(device) else FULL_PRECISION)
        self._first: Feed = {}
        self.ids: list[int] = []

    @property
    def xml(self) -> Path:
        return self._export.folder / self.decoder

    @abstractmethod
    def start(self, prompt: Any, images: Sequence[Any], audio: Any, settings: Mapping[str, Any]) -> None:
        """`settings` are arguments for the pipeline's `generate`."""

    def feed(self, token: int | None, length: int) -> Feed:
        """Return the inputs that append the prompt, or a token to `length` cached ones."""
        feed = self._first if token is None else self._later(token, length)
        return {name: values.copy() for name, values in feed.items()} | {"beam_idx": np.zeros(1, np.int32)}

    def best(self, logits: np.ndarray, step: int) -> int:
        return best_token(logits)

    @abstractmethod
    def _later(self, token: int, length: int) -> Feed: ...

    def _passes(self, *arguments: Any, **settings: Any) -> list[Pass]:
        ends = Ends(self._export)
        try:
            with ends.pipeline(self.kind, self._properties) as pipeline, ends.listening():
                pipeline.generate(*arguments, **settings | {"do_sample": False, "num_beams": 1})
        except (RuntimeError, TypeError, ValueError) as error:
            raise OvdebugError(f"GenAI refuses this input: {native_reason(error)}. Check it.") from error
        return ends.passes


class _Pictures(Front):
    kind, decoder = VISION_LANGUAGE, LANGUAGE_IR
    note = "GenAI makes the prompt's embeddings on the CPU. The stepper's layers are those of the language model."
    # Beside the embeddings, the mask and the positions, these are the same for every token of a reply.
    _CONSTANT = ("token_type_ids", "visual_pos_masks", "deepstack_visual_embeds")

    def start(self, prompt: Any, images: Sequence[Any], audio: Any, settings: Mapping[str, Any]) -> None:
        if audio is not None or not isinstance(prompt, str):
            raise OvdebugError(f"{self._export.name} takes a text and pictures. Give -p, and --image.")
        check_prompt(prompt)
        tensors = {"images": [to_tensor(as_image(one)[None]) for one in images]} if len(images) else {}
        passes = self._passes(prompt, **tensors, **settings, max_new_tokens=2, ignore_eos=True)
        first, second = (one.inputs for one in of_model(passes, part_name(self.xml)))
        if unknown := {*second} - {"inputs_embeds", "attention_mask", "position_ids", *self._CONSTANT}:
            raise OvdebugError(f"Only GenAI can feed {listing(sorted(unknown))} to this model. Use `ovdebug run`.")
        *texts, last = of_model(passes, part_name(Path(EMBEDDINGS_IR)))
        ids = [token for one in texts for token in next(iter(one.inputs.values())).reshape(-1).tolist()]
        self._table = compile_model(self._export.folder / EMBEDDINGS_IR, "CPU", self._properties, None)
        # Some pipelines multiply what the table gives.
        own = self._table([*last.inputs.values()])[0]
        self._scale = np.float32(np.linalg.norm(second["inputs_embeds"]) / (np.linalg.norm(own) or 1))
        self._first, self._second, self.ids = first, second, ids

    def _later(self, token: int, length: int) -> Feed:
        feed = self._second | {
            "inputs_embeds": self._scale * self._table([np.array([[token]], np.int64)])[0],
            "attention_mask": np.ones((1, length + 1), np.int64),
        }
        if "position_ids" in feed:
            feed["position_ids"] = feed["position_ids"] + length - fed_length(self._first)
        return feed


class _Sound(Front):
    kind, decoder = SPEECH, DECODER_IR
    note = "GenAI encodes the first 30 seconds on the CPU. The stepper's layers are those of the decoder."

    def start(self, prompt: Any, images: Sequence[Any], audio: Any, settings: Mapping[str, Any]) -> None:
        if audio is None or prompt is not None or len(images):
            raise OvdebugError(f"{self._export.name} takes a sound alone. Give it with --audio.")
        if settings.get("return_timestamps"):
            raise OvdebugError("The stepper does not follow Whisper's rules for timestamps. Use `ovdebug run`.")
        window = read_json(self._export.folder / "preprocessor_config.json").get("n_samples", 480_000)
        given = in_genai_form({key: value for key, value in settings.items() if key != "apply_chat_template"})
        passes = self._passes(as_sound(audio)[:window].tolist(), **given, max_new_tokens=1)
        # A pass of one token may come first, which tells the language.
        self._first = next(x.inputs for x in of_model(passes, part_name(self.xml)) if fed_length(x.inputs) > 1)
        self._config = genai.WhisperGenerationConfig(self._export.folder / "generation_config.json")
        self.ids = self._first["input_ids"][0].tolist()

    def best(self, logits: np.ndarray, step: int) -> int:
        allowed = logits.copy()
        allowed[[*self._config.suppress_tokens, *(() if step else self._config.begin_suppress_tokens)]] = -np.inf
        return best_token(allowed)

    def _later(self, token: int, length: int) -> Feed:
        new = {"input_ids": np.array([[token]], np.int64), "cache_position": np.array([length], np.int64)}
        return {name: new.get(name, values) for name, values in self._first.items()}


def in_genai_form(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return Whisper's settings with a language such as "en" as its token."""
    language = settings.get("language")
    is_bare = isinstance(language, str) and not language.startswith("<|")
    return {**settings, "language": f"<|{language}|>"} if is_bare else dict(settings)


def front_of(export: Export, device: str, properties: Properties) -> Front | None:
    """Return None for a model that reads text alone."""
    kind = pipeline_of(export) if len(export.irs) > 1 else None
    return next((one(export, device, properties) for one in (_Pictures, _Sound) if one.kind == kind), None)
