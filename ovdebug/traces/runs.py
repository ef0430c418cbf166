"""Two runs side by side: how they were set up, which limits that calls for, and what they returned."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ovdebug.checks import precision
from ovdebug.checks.judge import Judge
from ovdebug.text import first_difference
from ovdebug.traces.event import Run

_FIELDS = ("producer", "model", "device", "backend", "weights", "emulate")


def roundings(run: Run) -> tuple[list[object], list[object]]:
    """Return the types that a run's values pass through, and those of its cache."""
    properties = run.properties
    if re.match(r"(\w+:)?NPU", run.device or ""):  # It does not tell, so its coarsest are assumed.
        properties = {precision.PRECISION: "f16", precision.GROUP: "32"}
    types = [properties.get(precision.PRECISION), run.emulate]
    types += ["i8"] if precision.quantises_activations(properties, run.weights) else []
    return types, precision.cache_types(properties)


def judge_of(
    actual: Run,
    expected: Run,
    versions: tuple[Mapping[str, str], Mapping[str, str]],
    whole_run: bool,
    rtol: float | None,
    atol: float | None,
) -> Judge:
    """Return the judge for two runs. Compressed weights and a 4-bit cache are differences, not rounding."""
    if _round_alike(actual, expected, versions):
        return Judge(whole_run, rtol, atol, basis="two runs that round alike", exact=True)
    choices = [(precision.LEAST_NOISE, "f32")]
    for run in (actual, expected):
        types, caches = roundings(run)
        if actual.weights != expected.weights:
            # Such models differ anyway, and so wide a limit would pass a real fault along with that.
            types = [name for name in types if name != "i8"]
        types += [run.weights] if precision.bits(run.weights) == 16 else []
        choices += [(precision.noise([name]), "i8 activations" if name == "i8" else str(name)) for name in types]
        choices += [(precision.noise((), [name]), f"a {name} cache") for name in caches if precision.bits(name) >= 8]
    return Judge(whole_run, rtol, atol, *max(choices, key=lambda choice: choice[0]))


def setup_differences(
    actual: Run, expected: Run, versions: tuple[Mapping[str, str], Mapping[str, str]]
) -> dict[str, tuple[str, str]]:
    """Return what both runs record otherwise, as the actual's value and the expected's."""
    if "files" in (actual.producer, expected.producer):
        return {}
    ours, theirs = ({key: getattr(run, key) for key in _FIELDS} | run.properties for run in (actual, expected))
    if actual.producer != expected.producer and {actual.producer, expected.producer} & {"transformers", "torch"}:
        # Only one side has OpenVINO's settings. Those that round are worth knowing.
        shown = ("producer", "model", "device", precision.PRECISION, precision.CACHE, "weights", "emulate")
        ours, theirs = ({key: side.get(key) for key in shown} for side in (ours, theirs))
    found = {key: (ours.get(key), theirs.get(key)) for key in ours | theirs}
    for a, e in (versions, (actual.build, expected.build), (actual.generation, expected.generation)):
        found |= {key: (a[key], e[key]) for key in a if key in e}
    said = {key: tuple("none" if value is None else str(value) for value in pair) for key, pair in found.items()}
    return {key: (a, e) for key, (a, e) in said.items() if a != e}


def result_differences(actual: Run, expected: Run, judge: Judge) -> Iterator[str]:
    """Say where two runs returned something else, as far as both got."""
    if actual.error != expected.error:
        yield f"The errors differ: {actual.error or 'none'} against {expected.error or 'none'}."
    parted = False
    for number, (ours, theirs) in enumerate(zip(actual.sequences, expected.sequences, strict=False)):
        parted |= ours.prompt_ids != theirs.prompt_ids or _part(ours.tokens, theirs.tokens)
        if _part(ours.tokens, theirs.tokens) and (step := first_difference(ours.tokens, theirs.tokens)) is not None:
            which = f" of sequence {number}" * (len(actual.sequences) > 1)
            yield (
                f"The runs took different tokens at step {step}{which}: "
                f"{ours.tokens[step]} against {theirs.tokens[step]}."
            )
    if parted:
        return
    # A run that went further has returned more, which is a gap and no difference.
    as_far = [len(one.tokens) for one in actual.sequences] == [len(one.tokens) for one in expected.sequences]
    for what, a, e in _returned(actual, expected):
        if a != e and (as_far or len(a) != len(e) or any(map(_part, a, e))):
            shown = (one[0] if len(one) == 1 else one for one in (a, e))
            yield "The runs returned different {}: {!r:.80} against {!r:.80}.".format(what, *shown)
            return
    # The two backends scale a beam's score otherwise.
    if as_far and actual.scores and expected.scores and actual.backend == expected.backend:
        limit, pairs = precision.token_limit(judge.noise), zip(actual.scores, expected.scores, strict=False)
        if not all(math.isclose(*pair, rel_tol=limit, abs_tol=limit) for pair in pairs):
            yield f"The runs returned different scores: {actual.scores!r:.80} against {expected.scores!r:.80}."


def returned_more(actual: Run, expected: Run) -> bool:
    """Whether one run's results are the beginning of the other's."""
    return any(a != e and len(a) == len(e) and not any(map(_part, a, e)) for _, a, e in _returned(actual, expected))


def _returned(actual: Run, expected: Run) -> Iterator[tuple[str, Sequence[Any], Sequence[Any]]]:
    if actual.text is not None and expected.text is not None:
        # Decoders differ in how many replacement characters they give for bytes that are not UTF-8.
        a, e = (
            [one.replace("\ufffd", "") for one in ([text] if isinstance(text, str) else text)]
            for text in (actual.text, expected.text)
        )
        yield "text", a, e
    if actual.returned is not None and expected.returned is not None:
        yield "ids", actual.returned, expected.returned


def _part(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    return any(a != e for a, e in zip(ours, theirs, strict=False))


def _round_alike(actual: Run, expected: Run, versions: tuple[Mapping[str, str], Mapping[str, str]]) -> bool:
    """Whether one program ran on one kind of machine with one input, so that even 16 bits give the same values."""
    if not (actual.build and expected.build) or actual.prompt != expected.prompt:
        return False
    if "GPU" in actual.build.get("processor", ""):
        return False  # It changes kernels as it learns the shapes.
    beside_the_point = {"model", "ovdebug", "python", "numpy", "torch", "transformers", *actual.generation}
    return not {*setup_differences(actual, expected, versions)} - (beside_the_point - {"num_beams"})
