"""A subject for each pipeline of a case.

`LLMPipeline` and `ContinuousBatchingPipeline` are, with `add_request` and `step`, and so are most of the others. The
rest are captured, and named as not replayed. So is whatever a case cannot hold: an adapter or a tokenizer that was
given in memory, and extensions. Parsers and streamers are judged by what they gave the script.

What a script does, and what its replay then does:
- Gives `config={...}`: Unpacks it. As in GenAI, a keyword wins over the same key.
- Gives a keyword that GenAI ignores, to `generate` or to a config: Leaves it out. The case has its name, GenAI's name
  for it and the script's line, and not its value.
- Sets stop tokens with `set_generation_config`: Honours them where GenAI does. A call that brings its own config
  without any gets them with SDPA, and not with paged attention.
- Sets a chat template, on a tokenizer or a pipeline: Sets it before the same call.
- Has a template that prints the date: Prints the time of the script's call, and so does the original model.
- Stops a reply with a streamer: Ends where the script's reply ended. With paged attention that is later than the
  streamer saw, since GenAI runs ahead of it.
- Gives the model in memory: Needs `--model DIR`. It has the constructor's generation config, not the folder's. Of
  several models, the one whose files are in DIR is replayed.
- Loads a GGUF file in parts: Needs all parts in one folder.
- Compiles `Text2ImagePipeline` for three devices: Uses all three. Another `--device` runs every model.
- Was interrupted in a call without a limit: Generates 512 tokens.

To find the end of a reply that GenAI returned only as text, the replay first generates it in a call that it cancels. So
the prefix cache then holds that prompt. A turn of a `VLMPipeline` chat that its streamer cancelled is not replayed.

If an entry cannot be written, as on a full disk, `capture` says so and adds no more. The case is then incomplete.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ovdebug.cases.folder import COMPILED, NUMBERED, OVERWRITTEN, UNRECORDED, Case, read_case
from ovdebug.cases.screening import Replayable, screen
from ovdebug.checks.coverage import CALL, Compared, Coverage, Missed
from ovdebug.checks.precision import PRECISION
from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import Workload
from ovdebug.experiments.describing import Describer
from ovdebug.experiments.lab import Lab
from ovdebug.kinds.registry import KINDS
from ovdebug.releases.release import Release, loaded, name_of
from ovdebug.runners.devices import check_device
from ovdebug.runners.request import check_emulation
from ovdebug.subjects.arguments import Arguments
from ovdebug.subjects.compiled import subjects_of_compiled
from ovdebug.subjects.flags import describe_properties
from ovdebug.subjects.subject import Observed, Subject
from ovdebug.text import listing


def subjects_of_case(lab: Lab, asked: Arguments, release: Release | None) -> tuple[list[Subject], list[Coverage]]:
    """Return the pipelines that can be replayed, and an entry on whatever cannot."""
    case, only = read_case(Path(str(asked.model))), asked.call
    with _reading(case):
        screened, refused = screen(case, Path(asked.moved_model) if asked.moved_model else None)
    found = [one if one.setup.kind == COMPILED else _named(one) for one in screened]
    coverage = [Coverage.of(CALL, Missed.LOST_CALLS, why=case.failure)] if case.failure else []
    for one in refused:
        entry = Coverage.of(CALL, Missed.NOT_REPLAYED, what=f"Pipeline {one.pipeline}, a {one.kind},", why=one.why)
        entry = Coverage.of(CALL, Compared.QUOTED, text=entry.why) if one.is_replaced else entry
        coverage += [entry.at(call) for call in one.calls or [None]]
    for call, why in (lost for one in found for lost in one.lost):
        coverage.append(Coverage.of(CALL, Missed.NOT_REPLAYED, what="It", why=why).at(call))
    for raised in (entry for one in found for entry in one.raised):
        why = f"it raised {raised.error}"
        coverage.append(Coverage.of(CALL, Missed.NOT_REPLAYED, what=f"The script's {raised.method}", why=why))
    for note in (noticed := [note for one in found for note in one.noticed]):
        if note.method == UNRECORDED:
            coverage.append(Coverage.of(CALL, Missed.UNRECORDED, after=note.arguments.get("after")))
        elif not any(other.arguments.get("read") for other in noticed):
            coverage.append(Coverage.of(CALL, Missed.KEPT_OUTPUTS, line=note.line))
    coverage = [one for one in coverage if only in (None, one.call)]
    if release and release.number == case.release and any(one.ending == "crashed" for one in case.entries):
        release = replace(release, converts=False)  # The script died under this release, and its tokenizer may be why.
    if release is None and case.release and case.release != loaded():
        coverage.append(Coverage.of(CALL, Compared.OTHER_RELEASE, theirs=name_of(case.release), ours=name_of(loaded())))
    # A pipeline without calls is of interest only if the script died or failed while it was built.
    wanted = [
        x
        for x in found
        if only in (None, *x.numbers) and (x.numbers or not (x.built and x.built.finished) or x.built.error)
    ]
    subjects = []
    for subject in (_subject(lab, case, one, asked, release) for one in wanted):
        if subject.setup.kind != COMPILED:
            subjects.append(subject)
            continue
        with _reading(case):
            own, more = subjects_of_compiled(lab, subject, asked.reference is not None)
        subjects, coverage = [*subjects, *own], [*coverage, *(one for one in more if only in (None, one.call))]
    if not subjects:
        numbers = [number for one in found for number in one.numbers]
        if only is not None and numbers and not coverage:
            raise OvdebugError(f"{case.folder} has no call {only} that can be replayed. It has {listing(numbers, 10)}.")
        why = " ".join(dict.fromkeys(one.why for one in coverage if not one.checked))
        why = why or case.empty or "No model was seen to run while it was captured. Capture the code that calls it."
        raise OvdebugError(f"{case.folder} has no call to diagnose. {why}")
    for observed in (one.observed for one in subjects if one.observed and one.observed.omitted):
        # Only the script's own results can show that what the replay lacks made no difference.
        reason = Compared.PARTLY_REPLAYED if observed.is_exact else Missed.PARTLY_REPLAYED
        coverage.append(Coverage.of(CALL, reason, names=observed.omitted))
    return subjects, coverage


@contextmanager
def _reading(case: Case) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError, AssertionError) as error:
        raise OvdebugError(
            f"{case.folder} is damaged: an entry does not hold what it should ({error!r}). Capture the script again."
        ) from error


def _subject(lab: Lab, case: Case, found: Replayable, asked: Arguments, release: Release | None) -> Subject:
    properties = describe_properties(Describer(lab.kept), asked.properties, asked.device or "")
    setup = replace(found.setup, device=asked.device or found.setup.device).changed(**properties)
    setup = replace(setup, device=check_device(setup.device, setup.properties), release=release)
    setup = replace(setup, emulate=check_emulation(asked.emulate, setup.device, release))
    calls, count = found.workload.calls, len(found.numbers)
    if asked.call is not None and setup.kind != COMPILED:
        index = found.numbers.index(asked.call)
        # A request that was added runs beside those that come later.
        if calls[place := found.workload.asking[index]].method != "add_request":
            calls, count = calls[: place + 1], index + 1
    # What a pipeline was built with before the capture is for the user to say.
    is_told = found.built and not found.built.setup.device and found.built.arguments.get("earlier")
    is_changed = (
        ((asked.device or properties) and not is_told) or asked.emulate or (release and release.number != case.release)
    )
    types = () if PRECISION in setup.properties else tuple(str(facts.get(PRECISION)) for facts in case.devices)
    omitted = tuple(dict.fromkeys(found.omitted))
    entries, ignored = tuple(found.captured[:count]), tuple(found.ignored)
    observed = Observed(case.folder, entries, found.built, not is_changed, types, omitted, ignored, (*found.raised,))
    late = tuple(one for one in found.noticed if one.method == OVERWRITTEN and one.arguments.get("read"))
    observed = replace(observed, overwritten=late)
    setup = setup if setup.kind == COMPILED else KINDS[setup.kind].prepared(setup, ())
    return Subject(setup.model, setup, Workload(calls), tuple(found.numbers[:count]), observed, asked.call)


def _named(found: Replayable) -> Replayable:
    """Return a pipeline with its calls as its kind makes them, and without those that it cannot make."""
    kind, own = KINDS[found.setup.kind], replace(found, calls=[], numbers=[], captured=[])
    numbered = zip(found.numbers, found.captured, strict=True)
    for call in found.calls:
        number, entry = next(numbered) if call.method.startswith(NUMBERED) else (None, None)
        try:
            own.calls.append(kind.named(call))
        except (ValueError, TypeError, AttributeError) as error:
            own.omitted.append(f"{call.method} ({error})") if number is None else own.lost.append((number, str(error)))
            continue
        if number is not None and entry is not None:
            own.numbers.append(number)
            own.captured.append(entry)
    own.setup = kind.prepared(own.setup, own.calls)
    return own
