"""Is the export right by its weights and its logits alone? Then no layer needs to be looked at.

Rounded weights change the logits, so the original model is given the export's weights, as they were rounded. The two
must then agree as closely; SmolLM2 int4 does to a mean KL of 1e-11. A model that is its own reference must decode what
it gives in one pass.

A fault that moves no logit by 5e-4 and is in no weight passes, and an overflow is predicted only from the reference's
values. `--thorough` measures the layers all the same. So does every diagnosis where the logits cannot decide: against a
trace, with AWQ or quantised activations, for rounded weights against another export, and for a hybrid or a `longrope`
model against an export. The other pipelines and plain IRs always have their layers measured.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ovdebug.checks.coverage import MODEL, Compared, Coverage
from ovdebug.checks.precision import F16_MAX, F32_AGREEMENT
from ovdebug.diagnosis.model.check import SoundExport
from ovdebug.diagnosis.model.text_check import TextCheck
from ovdebug.errors import BuildFailed
from ovdebug.experiments.data import STEPPER, Setup
from ovdebug.graph.weight_check import WeightVerdict
from ovdebug.kinds.gap import Gap
from ovdebug.kinds.text.baseline import Baseline, follow_ids, leads_to, logits_of
from ovdebug.kinds.text.example import TextExample
from ovdebug.references.reference import Reference
from ovdebug.runners.devices import FULL_PRECISION, is_cpu
from ovdebug.runners.one_pass import can_read_at_once

# A prompt's ids, and the tokens of a reply.
Reading = tuple[list[int], list[int]]


@dataclass(frozen=True)
class Oracle:
    """`reference` computes what a sound export does in f32. It is None where only the layers can tell."""

    reference: Reference | None
    weights: list[WeightVerdict]

    @property
    def has_wrong_weights(self) -> bool:
        return any(one.status == "wrong" for one in self.weights)


def find_oracle(baseline: Baseline, reference: Reference) -> Oracle:
    lab, model, export = baseline.lab, baseline.pipeline.model, reference.export
    # A graph that quantises its activations does so in f32 too.
    if reference.trace or any(node.type == "FakeQuantize" for node in baseline.graph.nodes):
        return Oracle(None, [])
    if reference.is_model(model):
        return Oracle(reference if can_read_at_once(baseline.export, baseline.graph) else None, [])
    weights = reference.compare_weights(lab, model)
    changed = [one for one in weights if one.status in ("wrong", "rescaled")]
    rounded = [one.name for one in weights if one.status == "rounded"]
    if changed:
        lab.tell(f"Weights: {len(changed)} of {len(weights)} differ from the reference's by more than rounding.")
    elif known := sum(one.status != "unknown" for one in weights):
        lab.tell(f"Weights: {known} are the reference's{', but for rounding' * bool(rounded)}.")
    is_unpaired = rounded and any(one.status == "unknown" and one.is_matrix and one.stored for one in weights)
    if changed or is_unpaired or (export and not can_read_at_once(export)):
        return Oracle(None, weights)
    return Oracle(reference.with_weights(model, rounded) if rounded else reference, weights)


def read_ahead(baseline: Baseline, oracle: Oracle, example: TextExample, replies: Sequence[Reading]) -> None:
    """Let the oracle read while its process is there."""
    if oracle.reference:
        for ids, tokens in _longest_first(example, replies):
            example.read_by(baseline.lab, oracle.reference, ids, tokens)


def ask(check: TextCheck, oracle: Oracle, replies: Sequence[Reading] = ()) -> SoundExport | None:
    """`replies` are the user's, which are held to the same."""
    lab, example, reference = check.lab, check.example, oracle.reference
    if reference is None or (example.peak and not example.peak[1] <= F16_MAX):
        return None
    readings, setup, gaps = _longest_first(example, replies), _in_f32(check), list[Gap]()
    expected = [example.read_by(lab, reference, *one) for one in readings]
    lab.stop_original()
    try:
        for (ids, tokens), theirs in zip(readings, expected, strict=True):
            ours = follow_ids(lab, "Running it in f32", setup, ids, tokens)
            gaps.append(Gap.of_logits(logits_of(ours, tokens), logits_of(theirs, tokens)))
            # A repetition penalty goes by each logit's sign, so even a shift of all can change a reply.
            shift = max(step.shift for step in gaps[-1].steps or ())
            if not gaps[-1].worst <= F32_AGREEMENT or shift > F32_AGREEMENT:
                return None
    except BuildFailed:
        return None
    outputs = example.measure(lab, setup, "Running it in f32")[0]
    return SoundExport(reference, oracle.weights, outputs, max(gaps, key=lambda gap: gap.worst))


def accept(check: TextCheck, sound: SoundExport) -> None:
    check.sound = sound
    check.lab.tell("Logits: the model itself is right in f32, so its layers are not measured.")
    check.note_unknown(sound.weights)
    if len(sound.gap.distances) == 1 and not check.example.stopped:
        check.coverage.append(Coverage.of(MODEL, Compared.NO_DECODING))


def _longest_first(example: TextExample, replies: Sequence[Reading]) -> list[Reading]:
    """Return those that no other begins with."""
    found = list[Reading]()
    for ids, tokens in sorted([(example.prompt_ids, example.tokens), *replies], key=lambda one: -len(one[1])):
        if not any(ids == one[0] and leads_to(one[1], tokens) for one in found):
            found.append((ids, tokens))
    return found


def _in_f32(check: TextCheck) -> Setup:
    """On the CPU, the subject must run in f32 anyway. That build then speaks for the export too."""
    subject = check.subject
    if check.exact and is_cpu(subject.device) and subject.release == check.lab.trusted:
        return check.exact
    return Setup(STEPPER, subject.model, "CPU", FULL_PRECISION)
