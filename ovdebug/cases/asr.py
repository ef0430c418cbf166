"""For Whisper, `ASRPipeline` only wraps `WhisperPipeline`. So its calls are replayed as that one's."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ovdebug.cases.folder import BUILD, Entry
from ovdebug.experiments.data import Native
from ovdebug.files import is_remote
from ovdebug.models.exports import read_json
from ovdebug.models.pipelines import ASR, SPEECH


def as_whisper(entries: Sequence[Entry], moved: Path | None) -> list[Entry]:
    """What the script got stays its own, so a fault of the wrapper shows as a difference from the replay."""
    whisper = {x.pipeline for x in entries if x.method == BUILD and x.setup.kind == ASR and _is_whisper(x, moved)}
    return [_converted(entry) if entry.pipeline in whisper else entry for entry in entries]


def _is_whisper(build: Entry, moved: Path | None) -> bool:
    folders = [*([] if is_remote(build.setup.model) else [Path(build.setup.model)]), *filter(None, [moved])]
    # One that is not here is refused later, with what to do.
    return (
        next(filter(None, (read_json(one / "config.json").get("model_type") for one in folders)), "whisper")
        == "whisper"
    )


def _converted(entry: Entry) -> Entry:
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
