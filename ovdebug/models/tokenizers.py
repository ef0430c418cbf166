"""A tokenizer that a later release has converted can crash an earlier one. That one gets a copy with its own.

Every release gets the same model IR. But a tokenizer that a later openvino-tokenizers has converted can crash an
earlier runtime. So under `--release` and `--python` it is converted again by that release, in a scratch folder, and a
note says so. It also says if the two treat a padded sample batch differently. Converting needs the `hf` extra, and the
`tokenizer_config.json` that an export keeps. Where your own installation, which runs the reference, is the older one,
it gets such a tokenizer too.

Without those flags the tokenizer is used as it is. If it crashes your installation, that is the finding.
"""

import hashlib
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from xml.etree import ElementTree

from ovdebug.errors import OvdebugError, OvdebugWarning, require_hf
from ovdebug.files import checksum, link_or_copy
from ovdebug.models.integrity import require_whole_ir
from ovdebug.releases.processes import command, ending, here, home, talk_to
from ovdebug.releases.release import OLDEST, Number, loaded, name_of, number_in

TOKENIZER_IRS = ("openvino_tokenizer.xml", "openvino_detokenizer.xml")
# The options of the first conversion that the second one keeps.
_KEPT = ("add_special_tokens", "skip_special_tokens", "clean_up_tokenization_spaces")
_SAMPLES = ["Hi", " It's 12,345 km  to Zürich .\n\t你好 🙂"]
_DIFFERENT = "different"


def too_new(folder: Path, release: Number) -> str | None:
    """Return the release that converted a folder's tokenizer, if it is later than this one."""
    made = number_in(settings_of(folder).get("openvino_tokenizers_version", ""))
    return name_of(made) if made and made[:2] > release[:2] else None


def require_whole_tokenizers(folder: Path) -> None:
    """Refuse a damaged tokenizer or detokenizer. A diffusion model keeps each of its own in a subfolder."""
    for name in TOKENIZER_IRS:
        for xml in (*folder.glob(name), *sorted(folder.glob(f"tokenizer*/{name}"))):
            require_whole_ir(xml)


def suited(folder: Path) -> Path:
    """Return the folder that GenAI is to load. It is another only where ovdebug, not the user, chose the release."""
    require_whole_tokenizers(folder)
    release = name_of(loaded())
    if (made := too_new(folder, loaded())) is None:
        return folder
    said = f"The tokenizer of {folder} was made by openvino-tokenizers {made}"
    if here.tokenizers is None:
        warnings.warn(f"{said}, and may crash {release}. Upgrade, or convert it again.", OvdebugWarning, stacklevel=2)
        return folder
    copy = here.tokenizers / f"for-{release}-{_state_of(folder)}"
    if not copy.is_dir():
        _make_copy(folder, copy, f"{said}, and may crash {release}")
    note = f"{said}, so {release} got one that was converted again in a scratch folder. The model's IR is the same."
    if (copy / _DIFFERENT).exists():
        note += " The two treat a sample text differently, so the conversion may be what changes a reply."
    warnings.warn(note, OvdebugWarning, stacklevel=2)
    return copy


def _state_of(folder: Path) -> str:
    """A script may export into the same folder again, and then needs a new copy. Weights are linked, and not read."""
    state: list[object] = [folder.resolve()]
    for path in sorted(filter(Path.is_file, folder.iterdir())):
        stat, is_read = path.stat(), path.suffix in (".json", ".jinja") or "tokenizer" in path.name
        state.append((path.name, stat.st_size, stat.st_mtime_ns, stat.st_ino, is_read and checksum(path)))
    return hashlib.sha256(repr(state).encode()).hexdigest()[:12]


def _make_copy(folder: Path, copy: Path, why: str) -> None:
    partial = copy.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    converting = [*command(here.release, f"{__name__}:convert", None, lend_all=True), str(folder), str(partial)]
    done = _run(converting)
    if done.returncode:
        raise OvdebugError(
            f"{why}. Converting it again failed: {_cause(done)}. "
            "Or run that release's `convert_tokenizer ORIGINAL --with-detokenizer` into a copy of the model."
        )
    for path in folder.iterdir():
        if path.is_file() and not (partial / path.name).exists():
            link_or_copy(path.resolve(), partial / path.name)
    if not too_new(folder, number_in(home().openvino) or OLDEST):
        comparing = [*command(None, f"{__name__}:compare", None), str(folder), str(partial)]
        if _DIFFERENT in _run(comparing).stdout.split():
            (partial / _DIFFERENT).touch()
    partial.rename(copy)


def add_tokenizer(folder: Path, copy: Path, size: int) -> None:
    """Give a copy the tokenizer of an export's Hugging Face files, or else one that shows each id as its number."""
    require_hf(f"{folder} has no {TOKENIZER_IRS[0]}, and making one", "transformers")
    if not (folder / "tokenizer_config.json").is_file():
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers

        # The converter wants a merge and a special token. Those lie past the model's ids.
        pieces = [*(f"<{number}>" for number in range(size)), "<", ">", "<>"]
        numbers = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, [("<", ">")]))
        numbers.pre_tokenizer, numbers.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        numbers.add_special_tokens(["<>"])
        (folder := copy / "numbers").mkdir()
        numbers.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(
            '{"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<>"}'
        )
    done = _run([*command(None, f"{__name__}:convert", None), str(folder), str(copy)])
    if done.returncode:
        raise OvdebugError(
            f"{folder} has no {TOKENIZER_IRS[0]}, and making one failed: {_cause(done)}. "
            "Run `convert_tokenizer ORIGINAL --with-detokenizer -o FOLDER`."
        )


def _cause(done: subprocess.CompletedProcess[str]) -> str:
    return next(reversed(done.stderr.strip().splitlines()), ending(done.returncode))[:300].rstrip(".")


def _run(arguments: list[str]) -> subprocess.CompletedProcess[str]:
    return talk_to(arguments)


def convert() -> None:
    """In a process of its own: convert the Hugging Face tokenizer that an export keeps beside its IRs."""
    original, target = map(Path, sys.argv[1:])
    try:
        require_hf("It", "transformers")
    except OvdebugError as error:
        sys.exit(str(error))
    sys.modules["torch"] = None  # type: ignore[assignment]  # Importing it takes longer than all the rest.
    import openvino
    from openvino_tokenizers import convert_tokenizer
    from transformers import AutoTokenizer

    if not (original / "tokenizer_config.json").is_file():
        sys.exit("the folder has no tokenizer_config.json. Copy the original model's tokenizer files there")
    settings = settings_of(original)
    tokenizer = AutoTokenizer.from_pretrained(original, local_files_only=True, trust_remote_code=False)
    tokenizer.chat_template = settings.get("chat_template") or tokenizer.chat_template
    tokenizer.padding_side = tokenizer.truncation_side = _padded_side(original) or tokenizer.padding_side
    options = {key: settings[key] == "True" for key in _KEPT if settings.get(key)}
    for name, model in zip(TOKENIZER_IRS, convert_tokenizer(tokenizer, with_detokenizer=True, **options), strict=True):
        openvino.save_model(model, target / name)


def compare() -> None:
    """At home: print whether two folders' tokenizers make the same of a padded batch."""
    from openvino_genai import Tokenizer

    seen = []
    for tokenizer in map(Tokenizer, sys.argv[1:]):
        encoded = tokenizer.encode(_SAMPLES)
        ids = encoded.input_ids.data.tolist()
        seen.append((ids, encoded.attention_mask.data.tolist(), tokenizer.decode(ids)))
    print("same" if seen[0] == seen[1] else _DIFFERENT)


def _padded_side(folder: Path) -> str | None:
    """The exporter pads and truncates a text generator's prompts on the left, and notes that only in the graph."""
    xml = folder / TOKENIZER_IRS[0]
    padding = ElementTree.parse(xml).find("layers/layer[@type='RaggedToDense']/data") if xml.is_file() else None
    if padding is None:
        return "left" if (folder / "generation_config.json").is_file() else None
    return "left" if padding.get("pad_right") == "false" else "right"


def settings_of(folder: Path) -> dict[str, str]:
    try:
        noted = ElementTree.parse(folder / TOKENIZER_IRS[0]).iterfind("rt_info/*")
    except (OSError, ElementTree.ParseError):
        return {}  # GenAI says what is wrong with the file.
    return {entry.tag: entry.get("value", "") for entry in noted}
