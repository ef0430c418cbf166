"""`diagnose`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ovdebug.diagnosis.bundles.archive import check_target
from ovdebug.diagnosis.result import Diagnosis
from ovdebug.errors import OvdebugError
from ovdebug.experiments.lab import Lab, open_lab
from ovdebug.files import StrPath, check_new_folder
from ovdebug.models.exports import Export
from ovdebug.models.hub import Progress
from ovdebug.releases.choosing import choose_release
from ovdebug.releases.processes import trusting
from ovdebug.releases.release import Release
from ovdebug.subjects.arguments import Arguments
from ovdebug.traces.trace import Trace


def diagnose(
    model: Export | StrPath,
    prompt: str | Iterable[Any] | None = None,
    reference: Trace | Export | StrPath | None = None,
    *,
    device: str | None = None,
    max_new_tokens: int | None = None,
    chat_template: bool = True,
    generation: Mapping[str, Any] | None = None,
    system: str | None = None,
    messages: Any = None,
    batch: bool = False,
    reply: str | Sequence[str] = (),
    images: Any = (),
    audio: Any = None,
    documents: str | Sequence[str] = (),
    inputs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    call: int | None = None,
    moved_model: StrPath | None = None,
    sweep: Sequence[int] = (),
    reproducer: StrPath | None = None,
    fix: StrPath | None = None,
    portable: bool = False,
    emulate: str | None = None,
    weights: str | None = None,
    trust_remote_code: bool = False,
    partial: bool = False,
    max_kl: float | None = None,
    thorough: bool = False,
    release: str | None = None,
    python: StrPath | None = None,
    bundle: StrPath | None = None,
    private: bool = False,
    progress: Progress | None = None,
    **properties: Any,
) -> Diagnosis:
    """Find why a model answers otherwise than a reference, and whose fault that is.

    `model` is one of these things. A case of `capture` brings its own calls: `call` picks one, and `moved_model` is
    where its model is now. A language model takes a `prompt` or several, each a text, a list of messages or a
    `ChatHistory`, after `system` and `messages`; `batch` sends them in one call, `generation` holds arguments for
    `generate`, and `sweep` gives prompt lengths to try. A vision-language model also takes `images`, Whisper takes
    `audio`, and one that embeds or ranks takes `documents`. Any IR takes `inputs`, and one with state a list of them.
    Pictures, sound and inputs may be files. Another machine's bundle or trace is judged against `moved_model` and the
    reference here.

    A `reply` that was made elsewhere is judged in the place of one made here; give one for each prompt. So are those in
    a file of OpenAI-style requests and responses, or in Model Server's log, whose model is `moved_model`.

    `reference` is a Hugging Face id or folder, an export, or a trace. Without one it is the model's original where the
    model is an id or its files name one that is here, else the same IR on the CPU at full precision. An original's own
    code runs only with `trust_remote_code`. `device` is the CPU, or the case's. `reproducer` is a folder for a bug
    report, and `fix` one for a fixed copy of the model. `max_new_tokens` limits the tokens that are compared. Without
    it that is every token of a case, the steps of a trace, or else up to 256. `partial` lets `bisect` and the command
    line accept an incomplete verdict. The weights' rounding is a fault where its mean KL is over `max_kl`, by default
    0.3. Of a language model, a `thorough` diagnosis goes on after a fault of the template, and measures every layer
    even where the logits are right. Other keywords are the pipeline's properties.

    The subject runs under the installed OpenVINO, under a `release` such as "2025.2", or under another `python`.
    `bundle` is a file to write for another machine. If `private`, neither it nor a reproducer has prompts or values.
    """
    asked = Arguments(
        model,
        prompt,
        reference,
        device=device,
        max_new_tokens=max_new_tokens,
        chat_template=chat_template,
        generation=generation,
        system=system,
        messages=messages,
        batch=batch,
        reply=reply,
        images=images,
        audio=audio,
        documents=documents,
        inputs=inputs,
        call=call,
        moved_model=moved_model,
        sweep=sweep,
        reproducer=reproducer,
        private=private,
        portable=portable,
        emulate=emulate,
        weights=weights,
        partial=partial,
        max_kl=max_kl,
        thorough=thorough or bundle is not None,
        properties=properties,
    )
    if private and bundle is None and reproducer is None:
        raise OvdebugError("--private applies to a bundle or a reproducer. Add --bundle FILE or --reproducer DIR.")
    if asked.is_received and (release or python or bundle or fix):
        raise OvdebugError(f"{model} is another machine's run. Leave --release, --python, --bundle and --fix out.")
    if bundle is not None and (asked.reply or asked.is_transcript):
        raise OvdebugError("A reply that was made elsewhere has no run to send. Leave --bundle out, and send its text.")
    if fix is not None:
        _check_fix(Path(fix), reproducer)
    if bundle is not None:
        check_target(Path(bundle))
    is_elsewhere = asked.is_received or release is not None or python is not None
    is_confined = asked.is_case or asked.is_received
    with trusting(trust_remote_code), open_lab(progress, confined=is_confined, converts=is_elsewhere) as lab:
        lab.start()
        chosen = choose_release(release, python, not inputs, lab.progress)
        return _in_the_lab(lab, asked, chosen, fix, bundle, private)


def _in_the_lab(
    lab: Lab, asked: Arguments, release: Release | None, fix: StrPath | None, bundle: StrPath | None, private: bool
) -> Diagnosis:
    """What maps the model's files is let go as this returns, before the lab is closed."""
    if asked.is_received:
        from ovdebug.diagnosis.bundles.receiving import examine_received

        return examine_received(lab, asked)
    # This process loads OpenVINO only now, while the worker does the same.
    from ovdebug.diagnosis.running import run_diagnosis

    diagnoser, result = run_diagnosis(lab, asked, release)
    if fix is not None:
        from ovdebug.diagnosis.outputs.fix import write_fixed

        result = write_fixed(diagnoser, result, Path(fix))
    if bundle is None:
        return result
    from ovdebug.diagnosis.bundles.sending import send

    return replace(result, bundled=send(diagnoser, result, Path(bundle), private))


def _check_fix(folder: Path, reproducer: StrPath | None) -> None:
    check_new_folder(folder, "the fixed model")
    if reproducer is not None and Path(reproducer).resolve().is_relative_to(folder.resolve()):
        raise OvdebugError(f"The reproducer would lie in {folder}, the fixed model. Give each its own folder.")
