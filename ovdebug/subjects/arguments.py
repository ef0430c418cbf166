"""What `diagnose` and `bisect` are asked about."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

from ovdebug.cases.folder import is_case
from ovdebug.errors import OvdebugError
from ovdebug.files import StrPath, check_new_folder
from ovdebug.models.exports import Export
from ovdebug.runners.media import listed
from ovdebug.traces.layout import is_trace
from ovdebug.traces.trace import Trace

_OF_MODELS = (".xml", ".gguf", ".bin", ".onnx", ".safetensors")


@dataclass
class Arguments:
    """Those of `diagnose`, checked against each other."""

    model: Export | StrPath
    prompt: Any = None
    reference: Trace | Export | StrPath | None = None
    device: str | None = None
    max_new_tokens: int | None = None
    chat_template: bool = True
    generation: Mapping[str, Any] | None = None
    system: str | None = None
    messages: Any = None
    batch: bool = False
    reply: Any = ()
    images: Any = ()
    audio: Any = None
    documents: Any = ()
    inputs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None
    call: int | None = None
    moved_model: StrPath | None = None
    sweep: Sequence[int] = ()
    reproducer: StrPath | None = None
    private: bool = False
    portable: bool = False
    emulate: str | None = None
    weights: str | None = None
    partial: bool = False
    max_kl: float | None = None
    thorough: bool = False
    properties: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, **keywords: Any) -> "Arguments":
        """Keywords that are no field are the pipeline's properties."""
        own = {one.name: keywords.pop(one.name) for one in fields(cls) if one.name in keywords}
        return cls(**own, properties=keywords)

    def __post_init__(self) -> None:
        if isinstance(self.prompt, Iterable) and not isinstance(self.prompt, str):
            self.prompt = list(self.prompt)
        model, given = self.model, (self.system is not None, self.messages is not None, not self.chat_template)
        self.images, self.documents = (listed(one) for one in (self.images, self.documents))
        self.reply = [self.reply] if isinstance(self.reply, str) else [*(self.reply or ())]
        asks = any((self.reply, self.prompt, self.batch, self.sweep, self.generation, self._has_media, *given))
        if (self.max_new_tokens is not None and self.max_new_tokens < 1) or any(length < 1 for length in self.sweep):
            raise OvdebugError("max_new_tokens and the lengths of a sweep must be 1 or more.")
        if self.max_kl is not None and not self.max_kl >= 0:
            raise OvdebugError(f"--max-kl is {self.max_kl}, but no KL is below 0. Give 0 or more.")
        if self.reproducer is not None:
            check_new_folder(Path(self.reproducer), "the reproducer")
        if self.is_received:
            running = (self.inputs, self.device, self.properties, self.emulate, self.reproducer, self.call is not None)
            if asks or any(running):
                raise OvdebugError(f"{model} is another machine's run. Give only --model, --reference and --weights.")
        elif self.is_transcript:
            if asks or self.inputs or not self.moved_model:
                raise OvdebugError(
                    f"{model} is no model, so it is read as a server's requests and responses. Give the model's folder "
                    "with --model, and no prompts."
                )
        elif self.reply and (self.batch or self.sweep or self._has_media):
            raise OvdebugError("--reply is for one text at a time. Leave --batch, --sweep and other inputs out.")
        elif self.is_case and (asks or self.inputs or self.weights):
            raise OvdebugError(
                f"{model} is a case, which brings its own calls. Leave the prompts and their options out."
            )
        elif not self.is_case and (self.call is not None or self.moved_model):
            raise OvdebugError(
                f"--call and --model apply to a case, and {model} is none. Make one with `ovdebug capture`."
            )
        elif self.inputs and asks:
            raise OvdebugError("--input runs an IR alone. Leave the prompts and their options out.")

    @property
    def name(self) -> str:
        return self.model.name if isinstance(self.model, Export) else str(self.model)

    @property
    def _has_media(self) -> bool:
        return bool(self.images or self.documents) or self.audio is not None

    @property
    def is_case(self) -> bool:
        return not isinstance(self.model, Export) and is_case(Path(self.model))

    @property
    def is_transcript(self) -> bool:
        path = None if isinstance(self.model, Export) else Path(self.model)
        return bool(path and path.is_file() and path.suffix.lower() not in _OF_MODELS and not self.is_received)

    @property
    def is_received(self) -> bool:
        """Whether the subject is another machine's bundle or trace. A bundle may have been given any name."""
        if isinstance(self.model, Export) or self.is_case:
            return False
        path = Path(self.model)
        if path.is_file():
            return path.suffix.lower() not in (".xml", ".gguf") and (path.suffix == ".zip" or is_zipfile(path))
        return is_trace(path) and not any(path.glob("*.xml"))
