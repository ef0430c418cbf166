"""Exporting a Hugging Face model once, and finding the export again."""

import json
import re
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ovdebug.errors import OvdebugError, require_hf
from ovdebug.files import cache_root, file_stem
from ovdebug.models import exporters, tasks
from ovdebug.releases.processes import here, home
from ovdebug.scratch import DRAFT, remove_drafts
from ovdebug.shell import command_line

Progress = Callable[[str], object]

WEIGHT_FORMATS = ("fp32", "fp16", "int8", "int4")
_WIDTH_KEYS = ("hidden_size", "intermediate_size", "moe_intermediate_size", "n_embd", "n_inner", "d_model", "ffn_dim")
_OPTIMUM_CLI = "from optimum.commands.optimum_cli import main; main()"
# The file by which a model is one of sentence-transformers'.
_SENTENCE_MODULES = "modules.json"
# A model of transformers has the first, and one of diffusers the second.
_CONFIGS = ("config.json", "model_index.json")
OWN_CODE = "the model brings Python code of its own"
TRUST_IT = "Read that code, and if you trust it, add --trust-remote-code."
_EXPORT_BY_HAND = "Export it with `optimum-cli export openvino`, and give the folder."
_GO_ONLINE = "Run this once with a network, and without HF_HUB_OFFLINE."
_NOT_ALL_CACHED = f"Hugging Face is out of reach, and its cache here may lack some of the model's files. {_GO_ONLINE}"
_HUB_TIMEOUT_SECONDS = 30
_IR = re.compile(r"((unet|transformer)/)?openvino_(\w+_)?model\.xml")
_CHECKPOINT = re.compile(r"((unet|transformer)/)?(diffusion_pytorch_)?model[^/]*\.safetensors")


def is_hub_id(name: object) -> bool:
    """Whether a name is `owner/model` and cannot be meant as a path. A mistyped path must not reach the network."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][\w-]*/\w[\w.-]*", name) or name.endswith(".xml"):
        return False
    return not Path(name).parent.exists()


def cache_folder() -> Path:
    """Return where exports are kept. A tokenizer that one release exported crashes older ones, so each has its own."""
    return cache_root() / f"openvino-{home().openvino}"


def export(model_id: str, weights: str = "fp32", progress: Progress | None = None) -> Path:
    """Return the folder of a model's export, which is made with optimum-intel once for each revision."""
    if weights not in WEIGHT_FORMATS:
        raise OvdebugError(f"Unknown weight format {weights!r}. Use one of {', '.join(WEIGHT_FORMATS)}.")
    name, current = f"{file_stem(model_id)}-{weights}", _current_config(model_id)
    if found := _find_export(name, current):
        return found
    require_hf(f"No folder is called {model_id}, and exporting it from Hugging Face", "optimum", "torch")
    offline = not _can_reach_hub(model_id)
    path, config = _download_config(model_id, offline)
    folder = _export_of(name, path)
    if folder.is_dir():
        return folder
    if offline:
        task = tasks.task_of(model_id, config, embeds=_cached(model_id, _SENTENCE_MODULES) is not None)
        doing = f"Exporting {model_id} from Hugging Face's cache as {weights}, for {task} (once)"
    else:
        with suppress(OvdebugError):  # Into the cache, so that a later export offline is for the same task.
            original_file(model_id, _SENTENCE_MODULES)
        # The hub calls a cross-encoder's task by a name that the exporter does not know.
        task = tasks.RANKING if tasks.ranks(config) else "auto"
        doing = f"Downloading and exporting {model_id} as {weights} (once)"
    if progress:
        progress(doing)
    return _export(model_id, config, weights, folder, task, offline)


def is_exported(model_id: str) -> bool:
    """Whether a repository holds an export, and no checkpoint to make one from. What is cached is asked first."""
    if not find_spec("huggingface_hub") or any(cache_folder().glob(f"{file_stem(model_id)}-*")):
        return False
    folder = snapshot(model_id)
    names = [one.relative_to(folder).as_posix() for one in folder.rglob("*")] if folder else []
    if not any(_IR.fullmatch(name) or _CHECKPOINT.fullmatch(name) for name in names):
        names = _files_on_hub(model_id) or []
    return any(map(_IR.fullmatch, names)) and not any(map(_CHECKPOINT.fullmatch, names))


def download(model_id: str, progress: Progress | None = None) -> Path:
    """Return the folder of a repository that is an export. A compiled model is code, and is left there."""
    from huggingface_hub import snapshot_download

    if not _can_reach_hub(model_id) and (folder := snapshot(model_id)):
        return folder
    if progress:
        progress(f"Downloading {model_id}, which is exported already")
    try:
        return Path(snapshot_download(model_id, ignore_patterns=["*.blob", "*.cl_cache"]))
    except Exception as error:  # The hub raises its own errors and its HTTP client's.
        raise OvdebugError(f"Hugging Face did not give {model_id}: {_cause(error)}. Check the network.") from error


def snapshot(model_id: str) -> Path | None:
    """Return the folder that Hugging Face's cache here has of a repository, whole or not."""
    found = (_cached(model_id, name) for name in _CONFIGS) if find_spec("huggingface_hub") else ()
    return next((Path(path).parent for path in found if path), None)


def revision(model_id: str) -> str | None:
    """Return the revision that transformers would load now, if the hub or its cache here can tell."""
    config = _current_config(model_id)
    return config.parent.name if config else None


def _current_config(model_id: str) -> Path | None:
    """The hub's cache keeps each revision in a folder that is named after it."""
    if not find_spec("huggingface_hub"):
        return None
    cached = {name: Path(path) for name in _CONFIGS if (path := _cached(model_id, name))}
    # For a file that it has not cached, the hub's client would try an absent network again and again.
    if cached or _can_reach_hub(model_id):
        with suppress(OvdebugError):
            return next(filter(None, (original_file(model_id, name) for name in (*cached, *_CONFIGS))), None)
    return next(iter(cached.values()), None)


def _export_of(name: str, config: Path) -> Path:
    return cache_folder() / f"{name}-{config.parent.name[:12]}"


def _find_export(name: str, config: Path | None) -> Path | None:
    """Return the export of the revision that `config` is of. Where none is known, it is the latest export."""
    if config is None:
        exports = filter(Path.is_dir, cache_folder().glob(f"{name}*"))
        return max(exports, key=lambda path: path.stat().st_mtime, default=None)
    if (folder := _export_of(name, config)).is_dir():
        return folder
    # Version 0.1 named no revision. Its export is of this one if this was here first, and no other is.
    folder, is_alone = cache_folder() / name, sum(map(Path.is_dir, config.parents[1].iterdir())) == 1
    return folder if is_alone and folder.is_dir() and config.lstat().st_mtime <= folder.stat().st_mtime else None


def export_folder(original: Path, weights: str, folder: Path, progress: Progress) -> Path:
    """Export a language model that transformers has saved."""
    require_hf(f"Exporting {original}", "optimum", "torch")
    progress(f"Exporting {original} as {weights}")
    try:
        config = json.loads((original / "config.json").read_bytes())
    except ValueError as error:
        raise OvdebugError(f"Cannot read {original / 'config.json'}: {error}. Correct it.") from error
    return _export(str(original.absolute()), config, weights, folder, tasks.TEXT_GENERATION)


def _export(
    model_id: str, config: dict[str, Any], weights: str, folder: Path, task: str, offline: bool = False
) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    library = "diffusers" if "_diffusers_version" in config else "transformers"
    options = ["--weight-format", weights, "--library", library, "--task", task]
    options += ["--cache_dir", HF_HUB_CACHE]  # The exporter's default ignores the variable of that name.
    options += ["--trust-remote-code"] * here.trusts
    if weights == "int4":
        options += ["--group-size", str(group_size(config))]
    folder.parent.mkdir(parents=True, exist_ok=True)
    remove_drafts(folder.parent)
    scratch = Path(tempfile.mkdtemp(prefix=DRAFT, dir=folder.parent))
    try:
        command = [_OPTIMUM_CLI, "export", "openvino", "--model", model_id, *options, str(scratch)]
        done = exporters.run_with(None, *command, offline=offline)
        if done.returncode and (version := exporters.wanted_by(done.stderr)):
            if not exporters.folder_of(version).is_dir():
                raise OvdebugError(
                    f"optimum-intel exports {model_id} only with transformers {version.removesuffix('.*')}. Put that "
                    "into ovdebug's cache, where only such exports use it, and run this again: "
                    + command_line(exporters.install_command(version))
                )
            done = exporters.run_with(version, *command, offline=offline)
        if done.returncode or not any(scratch.rglob("*.xml")):
            cause = next(reversed(done.stderr.strip().splitlines()), f"exit status {done.returncode}")
            advice = _NOT_ALL_CACHED if offline else _EXPORT_BY_HAND
            if "auto_map" in config and not here.trusts:
                cause, advice = OWN_CODE, TRUST_IT
            raise OvdebugError(f"Exporting {model_id} failed: {cause[:400].rstrip('.')}. {advice}")
        if not folder.is_dir():
            scratch.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return folder


def group_size(config: dict[str, Any]) -> int:
    """Return the largest usual int4 group that divides every width of a model, or -1 for one scale per channel."""
    config = config.get("text_config") or config
    widths = [config[key] for key in _WIDTH_KEYS if isinstance(config.get(key), int)]
    if config.get("head_dim") and config.get("num_attention_heads"):
        widths.append(config["head_dim"] * config["num_attention_heads"])
    return next((size for size in (128, 64, 32, 16) if all(width % size == 0 for width in widths)), -1)


def original_file(original: str, name: str) -> Path | None:
    """Return a file of a Hugging Face id or folder, or None where it has no such file."""
    if not is_hub_id(original):
        return path if (path := Path(original, name)).is_file() else None
    require_hf(f"Reading {original} from Hugging Face", "huggingface_hub")
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(original, name))
    except errors.EntryNotFoundError:
        return None
    except Exception as error:  # The hub raises its own errors and its HTTP client's.
        raise OvdebugError(f"Hugging Face did not give {original}: {_cause(error)}. Check the name.") from error


def _can_reach_hub(model_id: str) -> bool:
    return _files_on_hub(model_id) is not None


def _files_on_hub(model_id: str) -> list[str] | None:
    """Ask what the exporter would ask. A refusal is an answer too, with no files."""
    from huggingface_hub import errors, model_info

    try:
        return [one.rfilename for one in model_info(model_id, timeout=_HUB_TIMEOUT_SECONDS).siblings or ()]
    except Exception as error:  # The hub raises its own errors, one for HF_HUB_OFFLINE, and its HTTP client's.
        return [] if isinstance(error, errors.HfHubHTTPError | errors.HFValidationError) else None


def _cached(model_id: str, name: str) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # The hub takes fewer names than `is_hub_id` does.
        return path if isinstance(path := try_to_load_from_cache(model_id, name), str) else None
    return None


def _download_config(model_id: str, offline: bool) -> tuple[Path, dict[str, Any]]:
    from huggingface_hub import errors, hf_hub_download

    if offline and not any(_cached(model_id, name) for name in _CONFIGS):
        raise OvdebugError(
            f"{model_id} is no folder here, Hugging Face is out of reach, and its cache here lacks that model. "
            f"Check the name. {_GO_ONLINE}"
        )
    try:
        try:
            path = hf_hub_download(model_id, "config.json", local_files_only=offline)
        except errors.EntryNotFoundError:
            path = hf_hub_download(model_id, "model_index.json", local_files_only=offline)
        return Path(path), json.loads(Path(path).read_bytes())
    except Exception as error:  # The hub raises its own errors and its HTTP client's.
        raise OvdebugError(
            f"{model_id} is no folder here, and Hugging Face did not give it: {_cause(error)}. "
            "Check the name and the network."
        ) from error


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200].rstrip(".")
