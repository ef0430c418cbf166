"""The NPU's settings as features: those that the user gave, and the defaults of its LLM mode."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ovdebug.checks.precision import PRECISION
from ovdebug.experiments.data import Native, Setup
from ovdebug.kinds.judge import BACKEND, Attempt, Feature
from ovdebug.models.exports import MAIN_IR
from ovdebug.runners import npu
from ovdebug.runners.devices import FULL_PRECISION
from ovdebug.runners.npu_parts import WHISPER_DECODER
from ovdebug.runners.pipelines.building import TEXT_KINDS, TWO_BACKENDS

_HINT, _CHUNK = "PREFILL_HINT", "NPUW_LLM_PREFILL_CHUNK_SIZE"
_DEFAULT_CHUNK = 1024
# The plugin rounds its limits up to this.
_GRAIN = 64
# These say where a model runs, or are features of their own.
_KEPT = ("NPU_USE_NPUW", "NPUW_DEVICES", "NPU_PLATFORM", PRECISION, BACKEND, "CACHE_DIR", "WEIGHTS_PATH", "EXPORT_BLOB")
# These say how much it holds and reads at once, which the calls need.
_SIZES = (_CHUNK, *(f"{start}{key}" for start in ("", "NPUW_LLM_") for key in npu.NPU_LIMITS))
# What the LLM mode does unless it is told not to, with the value that tells it.
_DEFAULTS = {
    "NPUW_LLM_PREFILL_ATTENTION_HINT": ("STATIC", "the prompt's attention in several sizes"),
    "NPUW_LLM_GENERATE_PYRAMID": ("NO", "decoding with caches of several sizes"),
    "NPUW_LLM_CACHE_ROPE": ("NO", "a precomputed rotary table"),
    "NPUW_LLM_OPTIMIZE_V_TENSORS": ("NO", "a transposed cache of values"),
    "NPUW_LLM_SHARED_HEAD": ("NO", "one head for the prompt and the reply"),
    "NPUW_F16IC": ("NO", "f16 between the model's parts"),
    "NPUW_HOST_GATHER": ("NO", "looking embeddings up on the host"),
    "NPUW_ONLINE_PIPELINE": ("NONE", "splitting the model into parts"),
}
_DENSE = {"NPUW_LLM_PREFILL_MOE_HINT": "DENSE", "NPUW_LLM_GENERATE_MOE_HINT": "DENSE"}


@dataclass(frozen=True)
class Lengths:
    """The tokens of the longest prompt, and of the longest reply."""

    prompt: int
    reply: int


def given_features(setup: Setup, with_sizes: bool = False) -> Iterator[Feature]:
    """A blob comes first, since every other change compiles the IR in its place."""
    given = npu.flattened(setup.properties)
    if blob := npu.imported_blob(given):
        yield _feature(setup, f"the compiled model in BLOB_PATH ({blob})", {"BLOB_PATH": None}, 0, False)
    ours = {*_KEPT, *(() if with_sizes else _SIZES), "BLOB_PATH", *(WHISPER_DECODER if "NPUW_WHISPER" in given else ())}
    for key, value in given.items():
        is_plain = str(value) == ("STATIC" if key.endswith(_HINT) else _DEFAULTS.get(key, ("",))[0])
        if key.isupper() and key not in ours and not is_plain:
            yield _feature(setup, f"{key}={value!s:.60}", {key: None}, 1, False)


def llm_features(setup: Setup, config: Mapping[str, Any], lengths: Lengths | None) -> Iterator[Feature]:
    """`config` is the language model's. The likeliest come first, since each costs a compilation."""
    given, (longest, cache) = npu.flattened(setup.properties), npu.npu_limits(setup.properties)
    window = config.get("sliding_window", config.get("window_size")) if config.get("use_sliding_window", True) else None
    if lengths and isinstance(window, int) and window < cache and (limits := _limits_within(window, lengths)):
        yield _feature(setup, f"a static cache ({cache:,} tokens) longer than the model's window ({window:,})", limits)
    if given.get(_HINT, given.get(f"NPUW_LLM_{_HINT}")) != "STATIC":
        chunk, phrase = prefill_chunk(setup), f"the dynamic prefill ({_HINT}=DYNAMIC)"
        if lengths and 0 < chunk < min(longest, lengths.prompt):
            phrase = f"a prompt ({lengths.prompt:,} tokens) that is read in chunks of {chunk:,}"
        yield _feature(setup, phrase, {_HINT: "STATIC"})
    changes = [(f"{what} ({key})", {key: off}) for key, (off, what) in _DEFAULTS.items() if given.get(key) != off]
    if any("experts" in key and value for key, value in config.items()) and not given.items() >= _DENSE.items():
        changes.insert(0, ("running only the chosen experts", _DENSE))
    yield from (_feature(setup, *one) for one in changes)
    if lengths and sum((least := _least_limits(lengths)).values()) < cache:
        yield _feature(setup, f"a static cache of {cache:,} tokens", least)


def prefill_chunk(setup: Setup) -> int:
    """Return how many tokens of a prompt the dynamic prefill reads at once. Zero is for all."""
    return int(npu.flattened(setup.properties).get(_CHUNK, _DEFAULT_CHUNK))


def on_the_cpu(attempt: Attempt) -> Attempt:
    """Return the same calls on the CPU in f32, with the attention that GenAI takes for an NPU."""
    setup = attempt.setup
    kept = {key: value for key, value in setup.properties.items() if key.islower() and key != "devices"}
    if isinstance(draft := kept.get("draft_model"), Native):
        kept["draft_model"] = draft.changed(device="CPU", properties={})
    elif setup.kind in TWO_BACKENDS:
        kept[BACKEND] = "SDPA"
    return replace(attempt, setup=replace(setup, device="CPU", properties=kept | FULL_PRECISION))


def _feature(setup: Setup, phrase: str, changes: dict[str, Any], cost: int = 2, is_trade: bool = True) -> Feature:
    def undo(one: Attempt) -> Attempt:
        return one.with_properties(**npu.changing(one.setup.properties, changes, is_text))

    is_text = setup.kind in TEXT_KINDS or Path(setup.model).name == MAIN_IR
    fix = {"properties": npu.changing(setup.properties, changes, is_text)}
    return Feature(next(iter(changes)), phrase, undo, fix, cost=cost, cause="state", origin="plugin", is_trade=is_trade)


def _least_limits(lengths: Lengths) -> dict[str, int]:
    return dict(zip(npu.NPU_LIMITS, (-(-x // _GRAIN) * _GRAIN for x in (lengths.prompt, lengths.reply)), strict=True))


def _limits_within(size: int, lengths: Lengths) -> dict[str, int] | None:
    """Return the widest limits whose cache has at most this size, if the calls fit into them."""
    prompt, reply = _least_limits(lengths).values()
    if (spare := size // _GRAIN * _GRAIN - prompt - reply) < 0:
        return None
    more = min(spare, max(npu.NPU_LIMITS["MIN_RESPONSE_LEN"] - reply, 0))
    return dict(zip(npu.NPU_LIMITS, (prompt + spare - more, reply + more), strict=True))
