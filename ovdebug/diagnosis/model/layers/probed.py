"""One check's look at the layers: the probe on a device, against a reference."""

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from ovdebug.checks import precision
from ovdebug.checks.coverage import MODEL, Coverage, Missed
from ovdebug.checks.precision import F32_AGREEMENT, GROUP, PRECISION, bits
from ovdebug.diagnosis.findings import Origin
from ovdebug.diagnosis.model.layers import survey as jobs
from ovdebug.diagnosis.model.layers.edges import find_edges, moved
from ovdebug.diagnosis.model.layers.outline import beyond_arithmetic, beyond_rounding, outline_shares
from ovdebug.diagnosis.model.layers.suspects import SAME_WEIGHTS, Verdict, compression_ratio, judge
from ovdebug.diagnosis.model.layers.trades import find_trades, holding
from ovdebug.diagnosis.model.layers.undoing import replay_undoing
from ovdebug.diagnosis.model.layers.unrounded import Unrounded, measure_unrounded, off_blocks, sharpened
from ovdebug.errors import OvdebugError
from ovdebug.experiments.channel import WorkerDied
from ovdebug.experiments.data import Setup
from ovdebug.experiments.documents import qualified
from ovdebug.experiments.identity import key_of
from ovdebug.experiments.keeping import compute_once
from ovdebug.experiments.lab import Lab
from ovdebug.graph.ir import block, role
from ovdebug.graph.weight_check import WeightVerdict
from ovdebug.kinds.example import Example
from ovdebug.kinds.gap import Gap
from ovdebug.kinds.text.example import TextExample
from ovdebug.runners.devices import is_npu
from ovdebug.runners.probe import ForwardPass
from ovdebug.runners.sizes import NoRoom

# Of a long prompt, so many blocks may be recorded whole: one for each finding.
_MOST_OPENED = 3
Result = TypeVar("Result")


@dataclass(eq=False)
class ProbedLayers:
    """A fault that shows here has this `origin`. The probe quantises neither its cache nor its activations.

    `weights` are the verdicts on the weights themselves, where the reference has any.
    """

    lab: Lab
    probe: Setup
    example: Example
    origin: Origin
    weights: list[WeightVerdict]
    notes: list[str]
    coverage: list[Coverage]
    survey: jobs.Survey = field(init=False)
    gap: Gap = field(init=False)
    # The precisions of the probe, and of the reference as far as its trace says.
    settings: dict[str, str] = field(init=False)
    reference_settings: dict[str, str] = field(init=False)
    verdicts: list[Verdict] = field(init=False)
    # The modules whose scales were shown to cancel.
    traded: list[str] = field(default_factory=list)
    # The keys of the values that are not what the reference has under their names.
    unpaired: set[str] = field(default_factory=set)
    # Whether the model is wrong when it reads the prompt at once, as the probe does not.
    errs_at_once: bool = False
    # Whether it is further off because the probe reads the prompt in pieces.
    errs_in_pieces: bool = False
    # Of a long prompt in a compressed model: the own errors with the reference's weights, by key.
    unrounded: dict[str, Unrounded] = field(default_factory=dict)

    def __post_init__(self) -> None:
        run = self.example.reference.run
        self.reference_settings = precisions("", run.properties, run.emulate) | {"weights": run.weights or "f32"}
        if bits(run.weights) >= 16:
            self.reference_settings.pop(GROUP, None)  # It applies to quantised weights only.
        self._judge_layers()
        if self.survey.spans and (blocks := self._doubtful_blocks()):
            self._open(blocks[:_MOST_OPENED])

    def _doubtful_blocks(self) -> list[str]:
        """Return the first block of each kind of fault, and then the others."""
        if first := self.survey.non_finite:
            return [block(first.name)] if block(first.name) else []
        names = [verdict.reading.name for verdict in self.suspects]
        firsts = {role(name): name for name in reversed(names)}.values()
        worst = [one.reading.name for one in sorted(self.suspects, key=lambda one: -one.excess)]
        ranked = [*(name for name in worst if name in firsts), *self.outline_suspects, *worst]
        return [*filter(None, dict.fromkeys(map(block, ranked)))]

    def _open(self, blocks: list[str]) -> None:
        """Measure again, with every layer of these blocks recorded for all tokens."""
        assert isinstance(self.example, TextExample)
        try:
            self.example = self.example.opening(self.lab, blocks)
        except NoRoom as error:
            self.coverage.append(Coverage.of(MODEL, Missed.NO_ROOM, blocks=blocks, error=str(error)))
        else:
            self.unpaired = set()
            self._judge_layers()

    def _judge_layers(self) -> None:
        if isinstance(self.example, TextExample) and self.example.window:
            self.lab.stop()  # The worker may have read the whole prompt in one pass.
            self._measure_unrounded(self.example)
        self._measure(set())
        self.gap, alone = self.example.gap(self.survey.outputs), self.verdicts
        trades = [] if self.survey.non_finite or self.origin != "export" else find_trades(alone, self.weights)
        trades = [trade for trade in trades if self._is_wanted(trade.passed | trade.ends)]
        while trades or self.verdicts is not alone:
            self._measure({key for trade in trades for key in trade.passed})
            if (held := holding(trades, self.verdicts)) == trades:
                break
            trades = held
        members = {key for trade in trades for key in trade.passed | trade.ends}
        self.traded = list(dict.fromkeys(one.reading.module for one in alone if one.reading.key in members))
        if self.origin == "export" and not self.survey.non_finite and (edges := find_edges(self.verdicts)):
            passed, self.unpaired = {key for trade in trades for key in trade.passed}, {*edges}
            self._measure(passed)
            if (shown := moved(edges, self.verdicts)) != self.unpaired:
                self.unpaired = shown
                self._measure(passed)
        self.verdicts = [self._with_its_weight(verdict) for verdict in self.verdicts]
        self._blame_unrounded(alone)

    def _measure_unrounded(self, example: TextExample) -> None:
        if not (self.origin == "export" and example.needs.is_rounded and example.origin):
            return
        arguments = [one for one in example.passes if not one.step], example.origin.location, self._opened
        try:
            measured = self._compute("Running each block with the reference's weights", measure_unrounded, *arguments)
        except WorkerDied:
            raise
        except OvdebugError as error:
            self.coverage.append(Coverage.of(MODEL, Missed.ROUNDING_HIDES, error=str(error)))
        else:
            self.unrounded |= {one.key: one for one in measured}

    def _blame_unrounded(self, alone: list[Verdict]) -> None:
        """A module that trades a scale has a verdict only among those that were judged `alone`."""
        measured = {name: one for name, one in self.unrounded.items() if block(name) in ("", *self._opened)}
        judged = {one.reading.name for one in self.verdicts} | self.unpaired
        traded = [sharpened(replace(one, excess=0.0), measured) for one in alone if one.reading.name not in judged]
        self.verdicts = [*(sharpened(one, measured) for one in self.verdicts), *(x for x in traded if x.suspect)]

    def replay(self, passes: Sequence[ForwardPass], assigned: Collection[str] = ()) -> list[np.ndarray]:
        return self._compute(self._doing, jobs.replay, list(passes), set(assigned))

    def replay_uncut(self, passes: Sequence[ForwardPass]) -> list[np.ndarray]:
        """Without cuts, a pass of any length takes little memory, in a worker of its own."""
        uncut = copy(self)
        uncut.probe = replace(self.probe, cuts=())
        self.lab.stop()
        outputs = uncut._compute("Reading the prompt at once", jobs.replay, list(passes), set())
        self.lab.stop()
        return outputs

    def gap_assigning(self, keys: Collection[str]) -> Gap:
        """Run the probe with the reference's values at these points. On a device, it has its routing too."""
        keys = {*keys, *(self.survey.routers.values() if self.origin != "export" else ())}
        return self.example.gap(self.replay(self.example.passes, keys))

    def gap_undoing(self, keys: Collection[str], kept: Mapping[str, float] | None = None) -> Gap:
        """Run the probe without the own errors of these points, but for a share that is `kept` of some.

        In 16 bits a small correction would be rounded away, so on a device they get the reference's values.
        """
        if not keys:
            return self.gap
        if self.origin != "export":
            return self.gap_assigning(keys)
        cut = {reading.key for reading in self.survey.readings}
        shares = dict.fromkeys(sorted(keys), 0.0) | {**(kept or {})}
        # An error that is no larger than rounding stays as it is: with other signs, it would do less only by chance.
        hidden = {one.reading.key for one in self.suspects if one.unrounded}
        shares = {name: share for name, share in shares.items() if not (name in hidden and share)}
        erring = {verdict.reading.key for verdict in (*self.suspects, *self.rounded)}
        arguments = self.example.passes, cut, shares, outline_shares(self.survey.spans, erring, shares)
        doing = "Trying without some layers' own errors"
        return self.example.gap(self._compute(doing, replay_undoing, *arguments))

    def shortened(self, steps: int) -> "ProbedLayers":
        """Return it with experiments of fewer steps, if those show the symptom."""
        brief = copy(self)
        brief.example = self.example.shortened(steps)
        brief.gap = brief.example.gap(self.survey.outputs[: len(brief.example.outputs)])
        return brief if brief.gap.worst > self.agreement else self

    @property
    def suspects(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.suspect]

    @property
    def quantised(self) -> bool:
        return any(reading.traits.storage for reading in self.survey.readings)

    @property
    def coarser_reference(self) -> str | None:
        """The reference's weight type, where it is quantised to fewer bits than the model's."""
        theirs = self.reference_settings["weights"]
        ours = min((bits(r.traits.storage) for r in self.survey.readings if r.traits.storage), default=16)
        return theirs if bits(theirs) < ours else None

    @property
    def rounded(self) -> list[Verdict]:
        """The verdicts on the layers whose weights are rounded where the reference's are not."""
        ratio = compression_ratio(self.survey.readings)
        if self.origin != "export" or (ratio is not None and ratio <= SAME_WEIGHTS):
            return []
        narrow = [one for one in self.verdicts if one.reading.traits.is_rounded]
        return narrow if any(max(one.reading.own) > precision.unit("f16") / precision.SIGMAS for one in narrow) else []

    @property
    def compressed(self) -> bool:
        return bool(self.rounded)

    @property
    def noise(self) -> float:
        """That of the probe's precision and the reference's own settings."""
        reference, sides = self.reference_settings, (self.settings, self.reference_settings)
        types = [side.get(PRECISION) for side in sides]
        if bits(reference["weights"]) == 16 and self.origin == "export":
            types.append(reference["weights"])
        is_quantising = self.quantised and any(side.get(GROUP, "0") != "0" for side in sides)
        if is_quantising or self.survey.fake_quantised:
            types.append("i8")
        return precision.noise(types, precision.cache_types(reference))

    @property
    def agreement(self) -> float:
        """The distance up to which the probe's outputs agree with the reference's."""
        return precision.output_limit(self.noise)

    @property
    def healthy_level(self) -> float:
        """The same, for an experiment: tighter where neither side has any 16-bit type, not even in its cache."""
        sides = self.settings, self.reference_settings
        narrow = self.noise > precision.LEAST_NOISE or any(
            bits(x) < 32 for y in sides for x in precision.cache_types(y)
        )
        return self.agreement if narrow else F32_AGREEMENT

    @property
    def outline_suspects(self) -> list[str]:
        """The blocks that are off in a long prompt's middle, where their modules were not recorded."""
        survey = self.survey
        if self.compressed:
            off = beyond_rounding(survey.outline, survey.readings, survey.spans)
        else:
            verdicts = judge(survey.outline, self._sides, same_weights=self.origin != "export")
            off = beyond_arithmetic(verdicts, survey.readings, survey.spans)
        return [*dict.fromkeys([*off_blocks([*self.unrounded.values()], self._opened), *off])]

    @property
    def _opened(self) -> list[str]:
        return [*self.example.window.blocks] if isinstance(self.example, TextExample) and self.example.window else []

    @property
    def _sides(self) -> list[dict[str, str]]:
        return [self.settings, self.reference_settings]

    @property
    def _doing(self) -> str:
        return f"Measuring each layer's own error on {self.probe.device}"

    def _compute(self, doing: str, job: Callable[..., Result], passes: list[ForwardPass], *others: Any) -> Result:
        """The IR in f32 is the same check for every device and setting, so it is kept with its reference."""
        arguments = self.probe, passes, jobs.Recording.of(self.example.reference), *others
        if self.origin != "export" or (label := self.lab.labels.get(self.example.reference.folder)) is None:
            return self.lab.compute(doing, job, *arguments)
        key = key_of([self.probe.model], label.key, self.lab.trusted, qualified(job), self.probe, passes, others)
        return compute_once(self.lab, replace(label, key=key), doing, job, *arguments)

    def _measure(self, passed: set[str]) -> None:
        arguments = self.example.passes, passed, {*self.unpaired}, self.origin != "export"
        self.survey = self._compute(self._doing, jobs.take_survey, *arguments)
        self.settings = precisions(self.probe.device, self.survey.properties, self.probe.emulate)
        self.verdicts = judge(self.survey.readings, self._sides, same_weights=self.origin != "export")

    def _is_wanted(self, keys: Collection[str]) -> bool:
        """A lone suspect has nobody to trade with, unless the weights say that it does."""
        members = [one for one in self.verdicts if one.reading.key in keys]
        rescaled = {one.module for one in self.weights if one.status == "rescaled"}
        return self.survey.awq or sum(one.excess > 1 or one.reading.module in rescaled for one in members) > 1

    def _with_its_weight(self, verdict: Verdict) -> Verdict:
        """A weight that differs throughout, while its module's output is right, is one that export has rearranged."""
        reading = verdict.reading
        if reading.name != reading.key or reading.module in self.traded:
            return verdict
        wrong = (one for one in self.weights if one.status == "wrong" and one.name in reading.traits.weights)
        kept = []
        for weight in wrong:
            # An expert shows only in the tokens that go to it.
            would_show = weight.wrong_share > 0.5 and not weight.experts
            would_show &= (weight.error or 0) > precision.SIGMAS * verdict.limits.max()
            # A norm or a bias takes part in every token, so none of its error is left for another input to show.
            negligible = not weight.is_matrix and max(reading.own) <= F32_AGREEMENT
            if verdict.excess > 1 or not (would_show or negligible):
                kept.append(weight)
        return replace(verdict, weights=tuple(kept)) if kept else verdict


def precisions(device: str, properties: dict[str, str], emulate: str | None) -> dict[str, str]:
    """Return the settings that a run computes with. The NPU does not tell, so its coarsest are assumed."""
    if is_npu(device):
        return {PRECISION: "f16", GROUP: "32"}
    return properties | ({PRECISION: emulate} if emulate and properties.get(PRECISION) != "bf16" else {})
