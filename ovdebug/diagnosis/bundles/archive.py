"""The bundle format, version 2: a ZIP file of bundle.json, a case and a trace.

Every later ovdebug opens this format, and version 1, which lacks `gaps`, `part` and `has_more`. It is a ZIP file of
`bundle.json`, and the folders `case` and `trace` where it has them.

Key of `bundle.json` - holds:
- `format`, `version`: `"ovdebug-bundle"`, and 2.
- `model`, `device`: The IR's or the pipeline's path on that machine, or the IR's name if `private`; where it ran.
- `part`: Of a pipeline of several models, the path of the trace's IR within its folder. Else null.
- `has_more`: Whether calls, tokens or inferences beyond the trace met no reference on that machine.
- `files`, `graph`: Each file's SHA-256 by its name; the names of the IR's own files.
- `environment`, `versions`: The machine as `ovdebug env --json` gives it; the versions that ran the model.
- `findings`: As in JSON output, with a `rank` that orders them and the `proof`, whose figures are strings. `confirmed`
  is derived again from those.
- `unchecked`, `gaps`: Sentences on what that diagnosis did not cover, and those of them that are missed steps.
- `prompt`, `templated`, `prompt_ids`: The text or the chat, whether the template was applied, and the ids that it gave.
  Null and empty if the call had no such prompt.
- `private`: Whether `--private` wrote it.
"""

import hashlib
import json
import re
import shutil
import zipfile
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, get_args

from ovdebug.checks.causes import Cause, Origin
from ovdebug.diagnosis.findings import Finding, Op, Quoted, Rank
from ovdebug.diagnosis.proof import Proof
from ovdebug.errors import OvdebugError
from ovdebug.files import blocks_of, replacing
from ovdebug.models.gguf import gguf_parts
from ovdebug.text import byte_size
from ovdebug.tokens.chat import Chat

FORMAT = "ovdebug-bundle"
VERSION = 2
MANIFEST, CASE, TRACE = "bundle.json", "case", "trace"
# What the trace may take, and what a whole bundle may unpack to.
TRACE_BYTES, _UNPACKED_BYTES = 100e6, 2e9
_TEXT_KEYS = ("layer", "setting", "kernel", "stage", "model", "file", "line")
_KEYS = ("cause", "summary", "evidence", "advice", "confirmed", "origin", "fused", "expert", "call", "fix", *_TEXT_KEYS)
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, OverflowError)
# What GenAI reads of a model's folder. Any other file there is the user's own, and even its name stays at home.
_MODEL_FILE = re.compile(
    r"openvino_(model|tokenizer|detokenizer)\.(xml|bin)|chat_template\.(jinja|json)|special_tokens_map\.json"
    r"|((generation|tokenizer|processor|preprocessor)_)?config\.json"
)


@dataclass(frozen=True)
class Bundle:
    """`files` has the SHA-256 of each of the model's files, and `graph` the names of those that the trace ran.

    `prompt` is what the `prompt_ids` were made of, where another tokenizer could be asked the same.
    """

    model: str
    device: str
    graph: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    unchecked: tuple[str, ...] = ()
    prompt: str | Chat | None = None
    templated: bool = True
    prompt_ids: list[int] = field(default_factory=list)
    private: bool = False
    # Of `unchecked`, what keeps that machine's diagnosis from being whole.
    gaps: tuple[str, ...] = ()
    # Of a pipeline of several stages: the path of the trace's IR within the model's folder.
    part: str | None = None
    # Whether there were calls or tokens beyond the trace, which that machine compared with no reference either.
    has_more: bool = False


def is_model_file(name: str) -> bool:
    return _MODEL_FILE.fullmatch(name) is not None


def hashes(model: Path) -> dict[str, str]:
    """Return the SHA-256 of a model's files: the IR's two, and of a language model's folder all that GenAI reads."""
    beside = model.parent.iterdir() if model.name == "openvino_model.xml" else ()
    paths = sorted(
        {*gguf_parts(model), model.with_suffix(".bin"), *(path for path in beside if is_model_file(path.name))}
    )
    found = {}
    for path in filter(Path.is_file, paths):
        digest = hashlib.sha256()
        for block in blocks_of(path):
            digest.update(block)
        found[path.name] = digest.hexdigest()
    return found


def check_target(path: Path) -> None:
    """Refuse a bad name before the work is done."""
    if path.exists():
        raise OvdebugError(f"{path} exists. Give --bundle a new name, such as report.zip.")


def write_bundle(path: Path, bundle: Bundle, folders: dict[str, Path]) -> None:
    described = vars(bundle) | {"findings": [*map(_described, bundle.findings)]}
    described["prompt"] = asdict(bundle.prompt) if isinstance(bundle.prompt, Chat) else bundle.prompt
    with replacing(path) as scratch, zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(MANIFEST, json.dumps({"format": FORMAT, "version": VERSION, **described}, indent=2))
        for name, folder in folders.items():
            for file in sorted(one for one in folder.rglob("*") if one.is_file()):
                with (
                    file.open("rb") as source,
                    archive.open(f"{name}/{file.relative_to(folder).as_posix()}", "w") as to,
                ):
                    shutil.copyfileobj(source, to)


def read_bundle(path: Path, folder: Path) -> Bundle:
    """Unpack a bundle into a folder. It may come from anyone: it is data, and its paths are not followed."""
    try:
        with zipfile.ZipFile(path) as archive:
            if (size := sum(one.file_size for one in archive.infolist())) > _UNPACKED_BYTES:
                raise ValueError(f"it unpacks to {byte_size(size)}, and the limit is {byte_size(_UNPACKED_BYTES)}")
            if MANIFEST not in archive.namelist():
                raise ValueError(f"it has no {MANIFEST}")
            data = json.loads(archive.read(MANIFEST))
            if data["format"] != FORMAT:
                raise ValueError(f"its format is {data['format']!r}")
            if data["version"] > VERSION:
                raise OvdebugError(
                    f"{path} is a bundle of format {data['version']}, but this ovdebug reads up to {VERSION}. "
                    "Upgrade ovdebug."
                )
            archive.extractall(
                folder, [name for name in archive.namelist() if name.startswith((f"{TRACE}/", f"{CASE}/"))]
            )
        return _bundle(data)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, *_MALFORMED) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else getattr(error, "strerror", None) or error
        raise OvdebugError(
            f"Cannot read {path} as a bundle: {cause}. Have it sent again, as `ovdebug diagnose --bundle` wrote it."
        ) from error


def _bundle(data: dict[str, Any]) -> Bundle:
    prompt, machine = data["prompt"], data["environment"]
    devices = {str(name): _texts(facts) for name, facts in machine["devices"].items()}
    return Bundle(
        str(data["model"]),
        str(data["device"]),
        [*map(str, data["graph"])],
        _texts(data["files"]),
        {"system": str(machine["system"]), "devices": devices},
        _texts(data["versions"]),
        tuple(map(_finding, data["findings"])),
        tuple(map(str, data["unchecked"])),
        prompt if prompt is None or isinstance(prompt, str) else Chat.of(prompt),
        bool(data["templated"]),
        [*map(int, data["prompt_ids"])],
        bool(data["private"]),
        tuple(map(str, data.get("gaps", ()))),
        data.get("part") and str(data["part"]),
        bool(data.get("has_more")),
    )


def _texts(given: dict[str, Any]) -> dict[str, str]:
    return {str(key): str(value) for key, value in given.items()}


def _described(finding: Finding) -> dict[str, Any]:
    described = {name: getattr(finding, name) for name in _KEYS} | {"rank": finding.rank.name, "proof": None}
    described["expected"] = finding.expected
    described["op"] = finding.op and [*map(asdict, finding.op)]
    if finding.proof:  # Strict JSON has no Infinity.
        described["proof"] = {key: str(value) for key, value in asdict(finding.proof).items()}
    return described


def _finding(data: dict[str, Any]) -> Finding:
    """Whether it is confirmed is derived again from its figures."""
    if data["cause"] not in get_args(Cause) or data["origin"] not in (None, *get_args(Origin)):
        raise ValueError(f"the finding {data['cause']!r} is of a kind that this ovdebug does not know")
    if proof := data["proof"]:
        figures = {key: float(proof[key]) for key in ("before", "after", "after_control", "healthy")}
        proof = Proof(str(proof["undoing"]), str(proof["control"]), **figures)
    texts: dict[str, Any] = {key: data.get(key) and str(data[key]) for key in _TEXT_KEYS}
    numbers: dict[str, Any] = {key: None if data.get(key) is None else int(data[key]) for key in ("call", "expert")}
    return Finding(
        data["cause"],
        Quoted(str(data["summary"]), tuple(map(str, data["evidence"])), str(data["advice"])),
        proof=proof,
        **texts,
        **numbers,
        origin=data["origin"],
        op=data["op"] and tuple(Op(str(one["name"]), str(one["type"])) for one in data["op"]),
        fused=tuple(map(str, data.get("fused") or ())) or None,
        fix=data["fix"] and dict(data["fix"]),
        rank=Rank[data["rank"]],
        is_tolerated=data.get("expected") is True and data["cause"] in ("weight-compression", "runtime-setting"),
    )
