"""Two runs side by side: how they were set up, which limits that calls for, and what they returned."""

from collections.abc import Iterator, Mapping

from ovdebug.checks import precision
from ovdebug.checks.judge import Judge
from ovdebug.text import first_difference
from ovdebug.traces.event import Run

_FIELDS = ("producer", "model", "device", "backend", "weights", "emulate")


def roundings(run: Run) -> tuple[list[object], list[object]]:
    """Return the types that a run's values pass through, and those of its cache."""
    properties = run.properties
    if "NPU" in (run.device or ""):  # It does not tell, so its coarsest are assumed.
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


def result_differences(actual: Run, expected: Run) -> Iterator[str]:
    """Say where two runs returned something else, as far as both got."""
    if actual.error != expected.error:
        yield f"The errors differ: {actual.error or 'none'} against {expected.error or 'none'}."
    alike = len(actual.sequences) == len(expected.sequences)
    for number, (ours, theirs) in enumerate(zip(actual.sequences, expected.sequences, strict=False)):
        step = first_difference(ours.tokens, theirs.tokens)
        alike &= step is None and ours.prompt_ids == theirs.prompt_ids
        if step is not None and step < min(len(ours.tokens), len(theirs.tokens)):
            which = f" of sequence {number}" * (len(actual.sequences) > 1)
            yield (
                f"The runs took different tokens at step {step}{which}: "
                f"{ours.tokens[step]} against {theirs.tokens[step]}."
            )
    if alike and actual.text is not None and expected.text is not None:
        # Decoders differ in how many replacement characters they give for bytes that are not UTF-8.
        a, e = (
            [one.replace("\ufffd", "") for one in ([text] if isinstance(text, str) else text)]
            for text in (actual.text, expected.text)
        )
        if a != e:
            yield f"The runs returned different text: {actual.text!r:.80} against {expected.text!r:.80}."


def _round_alike(actual: Run, expected: Run, versions: tuple[Mapping[str, str], Mapping[str, str]]) -> bool:
    """Whether one program ran on one kind of machine with one input, so that even 16 bits give the same values."""
    if not (actual.build and expected.build) or actual.prompt != expected.prompt:
        return False
    beside_the_point = {"model", "ovdebug", "python", "numpy", "torch", "transformers", *actual.generation}
    return not {*setup_differences(actual, expected, versions)} - (beside_the_point - {"num_beams"})
