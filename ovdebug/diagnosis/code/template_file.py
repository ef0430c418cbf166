"""Which of an export's chat templates GenAI reads, and which file has one that gives the right ids."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from ovdebug.errors import OvdebugError
from ovdebug.files import read_text
from ovdebug.kinds.text.baseline import Baseline
from ovdebug.kinds.text.own_files import OwnFiles, files_of
from ovdebug.kinds.text.requests import Request
from ovdebug.models.exports import Export, read_json
from ovdebug.models.tokenizers import settings_of
from ovdebug.references.reference import Reference
from ovdebug.runners.prompts import encode_prompt
from ovdebug.tokens.chat import Chat

JINJA, _JSON_FILES = "chat_template.jinja", ("chat_template.json", "tokenizer_config.json")


@dataclass(frozen=True)
class TemplateInUse:
    """A template in the converted tokenizer's rt_info wins over the files beside it. `right` was seen to cure.

    transformers and Model Server apply the template `outside` GenAI, and read the files.
    """

    place: Literal["script", "gguf", "tokenizer", "file", "outside"]
    right: Path | None = None


def reference_files(baseline: Baseline, reference: Reference) -> OwnFiles | None:
    if reference.is_model(baseline.pipeline.model):
        return baseline.files
    return OwnFiles(files_of(reference.location), baseline.tokenizer) if reference.location else None


def find(baseline: Baseline, request: Request, reference: Reference, wanted: list[int] | None) -> TemplateInUse:
    """`wanted` are the reference's ids, where they differ from the model's."""
    prompt, files = request.prompt, reference_files(baseline, reference)
    chat = Chat([{"role": "user", "content": prompt}]) if isinstance(prompt, str) else prompt
    if isinstance(chat, Chat) and chat.template:
        return TemplateInUse("script")
    if isinstance(chat, list) or chat.ids is not None:
        return TemplateInUse("outside")
    try:
        cures = files and files.template and encode_prompt(baseline.tokenizer, replace(chat, template=files.template))
    except OvdebugError:
        cures = None
    return of_export(baseline.export, reference, files.template if files and wanted and cures == wanted else None)


def of_export(export: Export, reference: Reference, right: str | None) -> TemplateInUse:
    """`right` is the reference's template, where that was seen to cure."""
    is_converted = bool(settings_of(export.folder).get("chat_template"))
    found = TemplateInUse("gguf" if export.gguf else "tokenizer" if is_converted else "file")
    if not (right and reference.location):
        return found
    folder = files_of(reference.location).folder.absolute()
    holding = (path for name in (JINJA, *_JSON_FILES) if (path := folder / name).is_file() and _template(path) == right)
    return replace(found, right=next(holding, None))


def _template(path: Path) -> object:
    return read_text(path) if path.name == JINJA else read_json(path).get("chat_template")
