"""An exported model on disk: its IR, its tokenizer and its settings."""

import json
import tempfile
import weakref
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ovdebug.errors import OvdebugError, native_reason
from ovdebug.files import StrPath
from ovdebug.models import hub
from ovdebug.models.gguf import convert_gguf, is_gguf
from ovdebug.models.integrity import require_whole_ir
from ovdebug.models.tokenizers import TOKENIZER_IRS, require_whole_tokenizers, suited
from ovdebug.scratch import discard
from ovdebug.text import listing

MAIN_IR = "openvino_model.xml"
# A diffusion model has this file, and a folder for each of its parts.
DIFFUSION_INDEX = "model_index.json"
_BOUNDARY_KEYS = (
    *("sliding_window", "window_size", "original_max_position_embeddings"),
    *("attention_chunk_size", "chunk_size", "mamba_chunk_size"),
)
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


@dataclass(frozen=True)
class Export:
    """A folder with one or more IRs. `name` is what the user called it."""

    name: str
    folder: Path
    irs: tuple[Path, ...]
    hub_id: str | None = None
    # The file that the folder was converted from.
    gguf: Path | None = None

    @property
    def xml(self) -> Path:
        """The one model of the export."""
        if len(self.irs) > 1:
            names = listing([path.relative_to(self.folder).as_posix() for path in self.irs])
            raise OvdebugError(f"{self.name} holds several models: {names}. Give one .xml.")
        return self.irs[0]

    @cached_property
    def config(self) -> dict[str, Any]:
        """The model's config.json; empty without one."""
        return read_json(self.folder / "config.json")

    @property
    def text_config(self) -> dict[str, Any]:
        """That of its language model."""
        return self.config.get("text_config") or self.config

    @property
    def context_length(self) -> int | None:
        """How many positions the model was made for, where its config says."""
        config = self.text_config
        return next((config[key] for key in _CONTEXT_KEYS if isinstance(config.get(key), int)), None)

    @property
    def boundaries(self) -> dict[str, int]:
        """The lengths past which its config has it compute otherwise: windows, chunks and a rotary switch."""
        config = self.text_config
        config = config | (config.get("rope_parameters") or config.get("rope_scaling") or {})
        config |= {} if config.get("use_sliding_window", True) else {"sliding_window": None}
        return {key: config[key] for key in _BOUNDARY_KEYS if isinstance(config.get(key), int) and config[key] > 1}

    @property
    def has_tokenizer(self) -> bool:
        return all((self.folder / name).is_file() for name in TOKENIZER_IRS)

    def require_tokenizer(self) -> None:
        # GenAI builds a Tokenizer from any folder, and fails only when it is used.
        folder = self.folder / "tokenizer" if (self.folder / DIFFUSION_INDEX).is_file() else self.folder
        needed = [folder / name for xml in TOKENIZER_IRS for name in (xml, xml.replace(".xml", ".bin"))]
        if missing := [path.name for path in needed if not path.is_file()]:
            raise OvdebugError(
                f"{self.name} has no tokenizer: {missing[0]} is missing. Export the model again with optimum-cli, "
                "or run `convert_tokenizer ORIGINAL --with-detokenizer -o FOLDER`."
            )
        require_whole_tokenizers(self.folder)

    @cached_property
    def loadable(self) -> Path:
        """The folder to give to GenAI: this one, or a copy whose tokenizer suits the release."""
        return suited(self.folder)

    @cached_property
    def tokenizer(self) -> Any:
        """GenAI's tokenizer for the folder."""
        from ovdebug.releases import genai

        self.require_tokenizer()
        try:
            return genai.Tokenizer(self.loadable)
        except RuntimeError as error:
            raise OvdebugError(f"Cannot load the tokenizer of {self.name}: {native_reason(error)}.") from error

    def generation_config(self) -> Any:
        """Return the GenerationConfig that GenAI starts from for this folder."""
        from ovdebug.releases import genai

        path = self.folder / "generation_config.json"
        try:
            config = genai.GenerationConfig(path) if path.is_file() else genai.GenerationConfig()
        except RuntimeError as error:
            raise OvdebugError(f"Cannot read {path}: {native_reason(error)}. Correct or remove it.") from error
        if config.eos_token_id == -1 and self.has_tokenizer and self.tokenizer.get_eos_token_id() >= 0:
            config.set_eos_token_id(self.tokenizer.get_eos_token_id())
        return config


def find_export(model: "Export | StrPath", weights: str | None = None, progress: hub.Progress | None = None) -> Export:
    """Resolve an exported folder, an .xml, a .gguf or a Hugging Face id, which is exported unless it is an export."""
    if isinstance(model, Export):
        return model
    export = locate_export(model, weights, progress)
    for xml in export.irs:
        require_whole_ir(xml)
    return export


def locate_export(model: StrPath, weights: str | None = None, progress: hub.Progress | None = None) -> Export:
    """Resolve a name as `find_export` does, but take an export whose weights are not there: its tokenizer may be."""
    name, path = str(model), Path(model)
    if hub.is_hub_id(model) and not hub.is_exported(name):
        folder = hub.export(name, weights or "fp32", progress)
        return Export(name, folder, model_irs(folder), hub_id=name)
    if not hub.is_hub_id(model) and not (name and path.exists()):
        raise OvdebugError(
            f"{name or 'The model'} does not exist. "
            "Give an exported folder, an .xml file, or a Hugging Face id such as owner/name."
        )
    if weights is not None:
        raise OvdebugError(f"{name} is exported already, so its weights cannot be chosen. Leave --weights out.")
    path = hub.download(name, progress) if hub.is_hub_id(model) else path
    if path.is_file() and is_gguf(path):
        folder = Path(tempfile.mkdtemp(prefix="ovdebug-gguf-"))
        converted = Export(name, folder, (folder / MAIN_IR,), gguf=path)
        weakref.finalize(converted, discard, folder)
        convert_gguf(path, folder)
        return converted
    if path.is_file():
        if path.suffix.lower() != ".xml":
            raise OvdebugError(f"{name} is not an OpenVINO IR. Give the .xml file or its folder.")
        return Export(name, path.parent, (path,))
    if not (irs := model_irs(path)):
        raise OvdebugError(
            f"{name} is not an OpenVINO export: it has no {MAIN_IR}. "
            "Make one with `optimum-cli export openvino --model ORIGINAL FOLDER`."
        )
    return Export(name, path, irs)


def is_export(path: Path) -> bool:
    """Whether a path is an IR, a folder of them or a GGUF file."""
    return path.suffix.lower() == ".xml" or is_gguf(path) or (path.is_dir() and bool(model_irs(path)))


def model_irs(folder: Path) -> tuple[Path, ...]:
    """Return the IRs of a folder, without the tokenizer's."""
    if (folder / MAIN_IR).is_file():
        return (folder / MAIN_IR,)
    if (folder / DIFFUSION_INDEX).is_file():
        return tuple(sorted(folder.glob(f"*/{MAIN_IR}")))
    return tuple(sorted(path for path in folder.glob("*.xml") if path.name not in TOKENIZER_IRS))


def part_name(xml: Path) -> str:
    """Return what events call one model of several: 'encoder_model' for openvino_encoder_model.xml, or 'unet'."""
    is_in_own_folder = xml.name == MAIN_IR and (xml.absolute().parent.parent / DIFFUSION_INDEX).is_file()
    return xml.absolute().parent.name if is_in_own_folder else xml.stem.removeprefix("openvino_")


def read_json(path: Path, kind: type = dict) -> Any:
    """Read a settings file; empty when there is none."""
    try:
        return kind(json.loads(path.read_bytes())) if path.is_file() else kind()
    except (OSError, ValueError, TypeError) as error:
        raise OvdebugError(f"Cannot read {path}: {error}. Correct it, or export the model again.") from error
