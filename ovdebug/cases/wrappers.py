"""For most models, `ASRPipeline` and `EmbeddingPipeline` only wrap another. Their calls are replayed as that one's."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ovdebug.cases.folder import BUILD, Entry
from ovdebug.experiments.data import Native
from ovdebug.files import is_remote
from ovdebug.models.exports import read_json
from ovdebug.models.pipelines import ANY_EMBEDDING, ASR, EMBEDDING, KOKORO, LANGUAGE_IR, SPEAKING, SPEECH, speaks


def unwrapped(entries: Sequence[Entry], moved: Path | None) -> list[Entry]:
    """What the script got stays its own, so a fault of the wrapper shows as a difference from the replay."""
    ways = {x.pipeline: _way_of(x, moved) for x in entries if x.method == BUILD}
    return [way(entry) if (way := ways.get(entry.pipeline)) else entry for entry in entries]


def _way_of(build: Entry, moved: Path | None) -> Callable[[Entry], Entry] | None:
    """A model that is not here is refused later, with what to do."""
    if build.setup.kind == SPEAKING:
        configs = (read_json(one / "config.json") for one in _folders(build, moved))
        return _of_kokoro if (config := next(filter(None, configs), None)) and not speaks(config) else None
    if build.setup.kind not in (ASR, ANY_EMBEDDING):
        return None
    folders = _folders(build, moved)
    if build.setup.kind == ANY_EMBEDDING:
        return None if any((one / LANGUAGE_IR).is_file() for one in folders) else _of_texts
    types = (read_json(one / "config.json").get("model_type") for one in folders)
    return _of_whisper if next(filter(None, types), "whisper") == "whisper" else None


def _folders(build: Entry, moved: Path | None) -> list[Path]:
    return [*([] if is_remote(build.setup.model) else [Path(build.setup.model)]), *filter(None, [moved])]


def _of_kokoro(entry: Entry) -> Entry:
    return replace(entry, arguments=entry.arguments | {"kind": KOKORO}) if entry.method == BUILD else entry


def _of_texts(entry: Entry) -> Entry:
    given = entry.arguments
    if entry.method == BUILD:
        return replace(entry, arguments=given | {"kind": EMBEDDING})
    texts, prompt = next(iter(given.get("args") or ()), given.get("text")), given.get("embedding_prompt")
    listed = [[texts] if isinstance(texts, str) else texts, *[prompt] * (prompt is not None)]
    result = entry.result.fields.get("embeddings") if isinstance(entry.result, Native) else None
    return replace(
        entry, method="embed_documents" if prompt is None else "embed", arguments={"args": listed}, result=result
    )


def _of_whisper(entry: Entry) -> Entry:
    if entry.method == BUILD:
        return replace(entry, arguments=entry.arguments | {"kind": SPEECH})
    arguments = {"raw_speech_input" if key == "audio_inputs" else key: _config(x) for key, x in entry.arguments.items()}
    if not isinstance(result := entry.result, Native):
        return replace(entry, arguments=arguments)
    first = {key: (result.fields.get(key) or [None])[0] for key in ("chunks", "words", "languages")}
    return replace(entry, arguments=arguments, result=result.changed(language=first.pop("languages"), **first))


def _config(value: Any) -> Any:
    if isinstance(value, list) and not (value and isinstance(value[0], float)):
        return [*map(_config, value)]
    if isinstance(value, Native) and value.type == "ASRGenerationConfig":
        return Native("WhisperGenerationConfig", {key: x for key, x in value.fields.items() if key != "context"})
    return value
