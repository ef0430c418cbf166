"""The bundle format: a ZIP file of bundle.json, a case and a trace. docs/bundles.md describes it."""

import hashlib
import json
import shutil
import zipfile
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, get_args

from ovdebug.diagnosis.findings import Cause, Finding, Op, Origin, Rank
from ovdebug.diagnosis.proof import Proof
from ovdebug.errors import OvdebugError
from ovdebug.files import replacing
from ovdebug.text import byte_size
from ovdebug.tokens.chat import Chat

FORMAT = "ovdebug-bundle"
VERSION = 1
MANIFEST, CASE, TRACE = "bundle.json", "case", "trace"
# What the trace may take, and what a whole bundle may unpack to.
TRACE_BYTES, _UNPACKED_BYTES = 100e6, 2e9
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, OverflowError)
_HASHED = (".xml", ".bin", ".json", ".jinja", ".gguf")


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


def hashes(model: Path) -> dict[str, str]:
    """Return the SHA-256 of a model's files: the IR's two, or all of a language model's folder that GenAI may read."""
    whole = model.name == "openvino_model.xml"
    paths = sorted(model.parent.iterdir()) if whole else [model, model.with_suffix(".bin")]
    found = {}
    for path in (path for path in paths if path.is_file() and path.suffix.lower() in _HASHED):
        with path.open("rb") as file:
            found[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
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
    """Unpack a bundle's trace into a folder. It may come from anyone: it is data, and its paths are not followed."""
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
            archive.extractall(folder, [name for name in archive.namelist() if name.startswith(f"{TRACE}/")])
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
    )


def _texts(given: dict[str, Any]) -> dict[str, str]:
    return {str(key): str(value) for key, value in given.items()}


def _described(finding: Finding) -> dict[str, Any]:
    described = asdict(finding) | {"rank": finding.rank.name}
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
    layer, setting, kernel = (data[key] and str(data[key]) for key in ("layer", "setting", "kernel"))
    return Finding(
        data["cause"],
        str(data["summary"]),
        tuple(map(str, data["evidence"])),
        str(data["advice"]),
        proof=proof,
        layer=layer,
        setting=setting,
        origin=data["origin"],
        op=data["op"] and tuple(Op(str(one["name"]), str(one["type"])) for one in data["op"]),
        kernel=kernel,
        fused=tuple(map(str, data.get("fused") or ())) or None,
        call=None if data["call"] is None else int(data["call"]),
        fix=data["fix"] and dict(data["fix"]),
        rank=Rank[data["rank"]],
    )
