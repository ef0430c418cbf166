"""Model Server's graph.pbtxt, as the pipeline that the server builds from it.

Start the server with `--log_level DEBUG`. With `TRACE`, the log also has the ids of prompt and reply, which are then
used. Of several models, the one that is named like the folder is judged. A log has no request ids. Where streamed
requests overlap, a reply that misfits is `incomplete`, since it may be another's.

If `--model` is a `graph.pbtxt` or a folder with one, the requests are also made again here, one after another, with the
server's scheduler, device and `plugin_config`, and judged as a case. Cache eviction, sparse attention and a draft model
are left out, and a device that is not here gives way to the CPU; the verdict is then `incomplete`.
"""

import ast
import json
import re
from pathlib import Path
from typing import Any

from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import Native, Setup
from ovdebug.files import read_text
from ovdebug.runners.devices import is_npu

GRAPH = "graph.pbtxt"
_OPTIONS = "LLMCalculatorOptions"
_SCHEDULER = {
    "max_num_batched_tokens": 256,
    "max_num_seqs": 256,
    "cache_size": 0,
    "dynamic_split_fuse": True,
    "enable_prefix_caching": False,
}
# These change what the server computes, and are not built here.
_UNBUILT = ("cache_eviction_config", "sparse_attention_config", "draft_models_path", "generation_config_path")
_TOKEN = re.compile(r"""#[^\n]*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[{}]|[\w.+-]+""")


def find_graph(model: Path) -> Path | None:
    return next((one for one in (model, model / GRAPH) if one.suffix == ".pbtxt" and one.is_file()), None)


def read_graph(path: Path) -> tuple[Setup, list[str]]:
    """Return the server's setup, and the options that it lacks."""
    try:
        options = _options(read_text(path))
        properties = json.loads(options.get("plugin_config") or "{}")
        scheduler = {key: type(default)(options.get(key, default)) for key, default in _SCHEDULER.items()}
        model, device = path.parent / options["models_path"], str(options.get("device") or "CPU").upper()
        # What is not a word names a place on the server.
        kept = {key: x for key, x in properties.items() if key.isupper() and re.fullmatch(r"[\w.]+", str(x))}
    except (KeyError, ValueError, TypeError, SyntaxError, AttributeError) as error:
        cause = f"it has no {error.args[0]}" if isinstance(error, KeyError) else error
        raise OvdebugError(
            f"Cannot read {path}: {cause}. Give the graph.pbtxt of a text model, or the model's folder."
        ) from error
    lacking = [
        *(key for key in _UNBUILT if key in options),
        *(key for key in properties if key not in (*kept, "CACHE_DIR")),
    ]
    kept.pop("CACHE_DIR", None)
    if options.get("pipeline_type") == "LM" or is_npu(device.upper()):
        return Setup("LLMPipeline", str(model), device, kept), lacking
    return Setup(
        "ContinuousBatchingPipeline",
        str(model),
        device,
        kept | {"scheduler_config": Native("SchedulerConfig", scheduler)},
    ), lacking


def _options(text: str) -> dict[str, Any]:
    """Return the calculator's own fields. One that is a message has None."""
    words = [one for one in _TOKEN.findall(text) if not one.startswith("#")]
    start = next((at for at, word in enumerate(words) if word.endswith((_OPTIONS, f"{_OPTIONS}.ext"))), None)
    if start is None:
        raise KeyError(_OPTIONS)
    found: dict[str, Any] = {}
    depth, name = 0, None
    for word in words[start + 1 :]:
        depth += (word == "{") - (word == "}")
        if not depth:
            break
        if name and (depth == 1 or word == "{"):
            found[name], name = _value(word), None
        elif depth == 1 and word not in "{}":
            name = word
    return found


def _value(word: str) -> Any:
    if word[0] in "'\"":
        return ast.literal_eval(word.replace("\n", " "))
    return {"true": True, "false": False, "{": None}.get(word.lower(), word)
