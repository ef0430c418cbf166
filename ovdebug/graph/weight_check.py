"""Every weight of an IR against its original, without a forward pass.

The statuses:
- `same`: Equal.
- `rounded`: Each value is at the level nearest to its original model, given its stored scale and zero point.
- `rescaled`: The same but for a factor per channel, which every matrix that reads it takes back, as after AWQ.
- `wrong`: Anything else, or scales that cost over three times the error of ones that fit. A plain factor is named.
- `unknown`: Only one side has it, the original model has it quantised, it is a codebook, GPTQ or bias correction has
  moved it, or a batch norm is folded in. This is incomplete.

Where most matrices are wrong, the reference may be another checkpoint, and the verdict says so.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ovdebug.checks.weights import WASTEFUL, Misfit, gain, misfit, row_factors
from ovdebug.graph.ir import Graph, Node, block, role
from ovdebug.graph.originals import Original, Originals
from ovdebug.graph.scaling import scaling_ports
from ovdebug.graph.weights import Weight, compressed_with, find_vectors, find_weights
from ovdebug.models.gguf_names import FROM_GGUF
from ovdebug.text import counted

Status = Literal["same", "rounded", "rescaled", "wrong", "unknown"]
_NEAREST = "within half a step of the reference"
_COARSE = "its scales do not fit its values, and cost {:.2g} times the error of ones that do"


@dataclass(frozen=True, slots=True)
class WeightVerdict:
    """`error` is the relative L2 error. `partners` are the weights whose scales were tried against this one's."""

    name: str
    module: str
    stored: str
    status: Status
    detail: str
    error: float | None = None
    wrong_share: float = 0.0
    is_matrix: bool = True
    partners: tuple[str, ...] = ()
    # Of a wrong weight in a mixture: the experts that are wrong.
    experts: tuple[int, ...] = ()
    # The element type of its values in the file.
    storage: str = ""


@dataclass(frozen=True, eq=False)
class _Factors:
    """A weight multiplies each output channel by `values`, to within the share `doubt`. Some readers may undo that."""

    name: str
    values: np.ndarray
    doubt: np.ndarray


def compare_weights(
    graph: Graph,
    originals: Originals,
    wanted: Callable[[str], bool],
    advance: Callable[[float], object] = lambda _: None,
) -> list[WeightVerdict]:
    """Return a verdict on each wanted matrix, norm and bias, also on those that only the reference has.

    `advance` gets the share of the values that is done.
    """
    return _Check(graph, originals).run(wanted, advance)


def coarse_weights(graph: Graph) -> list[WeightVerdict]:
    """Return the weights whose levels lie too far apart for their values, which needs no original to see."""
    found = []
    for weight in (one for one in find_weights(graph).values() if one.scale):
        if (waste := weight.rounded().waste()) > WASTEFUL:
            module, detail = weight.reader.module or weight.name, _COARSE.format(waste)
            found.append(WeightVerdict(weight.name, module, str(weight.type), "wrong", detail))
    return found


def other_checkpoint(verdicts: list[WeightVerdict]) -> str | None:
    """Say so if the matrices that differ are too many to be a fault."""
    judged = [one for one in verdicts if one.is_matrix and one.status != "unknown"]
    wrong = sum(one.status == "wrong" for one in judged)
    return f"{wrong} of {len(judged)} matrices are not the reference's" if wrong > max(len(judged) / 2, 3) else None


class _Check:
    def __init__(self, graph: Graph, originals: Originals) -> None:
        self._originals, self._tuned = originals, compressed_with(graph, "gptq")
        self._is_gguf = graph.model.has_rt_info([FROM_GGUF])
        self._has_awq = compressed_with(graph, "awq")
        self._calibrated = any(node.type == "FakeQuantize" for node in graph.nodes)
        weights = [*find_weights(graph).values(), *find_vectors(graph).values()]
        self._weights = sorted(weights, key=lambda weight: weight.reader.index)
        self._by_reader = {weight.reader: weight for weight in weights}
        self._factors: dict[Node, _Factors] = {}
        self._verdicts: dict[str, WeightVerdict] = {}
        # For each weight with factors: the matrices that read them, and whether each takes them back.
        self._readers: dict[str, dict[str, bool]] = {}
        self._unpaired: list[WeightVerdict] = []

    def run(self, wanted: Callable[[str], bool], advance: Callable[[float], object]) -> list[WeightVerdict]:
        # Scales are traded within a block, so a few weights need their neighbours, and no more.
        near = {block(weight.name) for weight in self._weights if wanted(weight.name)}
        weights = [weight for weight in self._weights if block(weight.name) in near]
        done, total = 0, sum(weight.type.size for weight in weights) or 1
        for weight in weights:
            if verdict := self._judge(weight):
                self._verdicts[weight.name] = verdict
            done += weight.type.size
            advance(done / total)
        settled = [self._settled(name) for name in self._verdicts]
        # Export and compression add vectors of their own. One whose siblings have partners is no such thing.
        paired = {role(name) for name in self._verdicts}
        settled += [one for one in self._unpaired if role(one.name) in paired]
        for name, is_matrix in self._originals.lacking(self._weights).items():
            detail = "the IR has no such weight, or stores it in a form that is not known"
            settled.append(WeightVerdict(name, name, "", "unknown", detail, is_matrix=is_matrix))
        return [verdict for verdict in settled if wanted(verdict.name)]

    def _judge(self, weight: Weight) -> WeightVerdict | None:
        """A weight whose rows are scaled is `wrong` until `_settled` finds the scale taken back."""
        module, original = weight.reader.module or weight.name, self._originals.of(weight)
        blank = WeightVerdict(weight.name, module, str(weight.type), "unknown", "", is_matrix=not weight.is_vector)
        blank = replace(blank, storage=weight.type.storage)
        if original is None:
            if weight.is_vector and weight.reader.type == "Multiply":  # Compression has put it there.
                values = weight.dequantise().reshape(-1)
                self._factors[weight.reader] = _Factors("", values, np.full(values.shape, 0.0))
            blank = replace(blank, detail="the reference has no such weight")
            self._unpaired += [blank] * weight.is_vector
            return None if weight.is_vector else blank
        if original.values.shape != weight.type.shape:
            return replace(blank, detail=f"the reference's is {list(original.values.shape)}")
        # A convolution with a norm folded in has the norm's name, and belongs to what holds them both.
        is_folded = weight.reader.folded and "Convolution" in weight.reader.type
        blank = replace(blank, module=original.module or (module.rpartition(".")[0] if is_folded else module))
        feeders, fit = self._feeders(weight), _misfit(weight, original)
        if fit.count and weight.is_vector and weight.reader.type == "Multiply":
            shifted = replace(original, values=1 + original.values.astype(np.float32))
            if (other := _misfit(weight, shifted)).error < fit.error and not other.count:
                if self._originals.adds_one_to_norms:
                    return replace(blank, status="same", detail="1 + the reference's", error=other.error)
                return replace(blank, detail="it is 1 + the reference's, which only some families mean")
        blank = replace(blank, error=fit.error, wrong_share=fit.count / fit.size)
        if self._is_gguf and fit.error and _is_rounded_twice(weight, original, fit):
            return replace(blank, status="rounded", detail="within the rounding of its GGUF blocks")
        if not fit.count:
            self._note_readers(weight, feeders, False)
            if fit.is_wasteful:
                return replace(blank, status="wrong", detail=_COARSE.format(fit.waste))
            return replace(blank, status="rounded" if fit.error else "same", detail=_NEAREST if fit.error else "equal")
        if self._calibrated and weight.reader.type == "Add":
            return replace(blank, detail="quantising activations corrects biases by design")
        if self._has_awq and (weight.is_stack or original.expert is not None):
            return replace(blank, detail="AWQ trades scales within an expert")
        verdict = self._of_scales(weight, original, feeders, blank, fit)
        if verdict.status == "wrong" and weight.is_stack:
            return _of_experts(weight, original, verdict)
        if verdict.status == "wrong" and original.expert is not None:
            return replace(verdict, experts=(original.expert,), detail=f"in expert {original.expert}, {verdict.detail}")
        return verdict

    def _of_scales(
        self, weight: Weight, original: Original, feeders: list[_Factors], blank: WeightVerdict, fit: Misfit
    ) -> WeightVerdict:
        ours, theirs = _by_output(weight, weight.dequantise()), _by_output(weight, original.values).astype(np.float32)
        slack = 0.0 if isinstance(original.slack, float) else _by_output(weight, original.slack)
        with np.errstate(all="ignore"):
            taken = np.prod([one.values for one in feeders], axis=0) if feeders else np.ones(1)
            theirs = theirs / taken
            slack = slack / np.abs(taken) + np.abs(theirs) * sum(one.doubt for one in feeders)
            low, high = (_by_output(weight, side) for side in weight.rounded().cells())
            sizes = np.nan_to_num(np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1), posinf=0)[:, None]
        names = tuple(one.name for one in feeders if one.name)
        if feeders:
            undone = _misfit(weight, Original(_as_stored(weight, theirs), _as_stored(weight, slack)))
            if not (undone.count or undone.is_wasteful):
                self._note_readers(weight, feeders, True)
                return replace(blank, status="rescaled", detail=f"{_NEAREST}, with scales that cancel", partners=names)
        with np.errstate(all="ignore"):
            least, greatest = row_factors(low - sizes * slack, high + sizes * slack, theirs)
            factors = np.where(np.isfinite(greatest - least), (least + greatest) / 2, sizes[:, 0])
            share = np.nan_to_num((greatest - least) / 2 / np.abs(factors), posinf=1.0)
        beyond = f"{fit.count:,} of {fit.size:,} values are more than half a step off"
        if not (least <= greatest).all() or not (ours.any(axis=1) == theirs.any(axis=1)).all():
            self._note_readers(weight, feeders, False)
            factor, unsure = gain(ours, theirs)
            if self._tuned and weight.rounded().is_quantised and abs(factor - 1) <= unsure:
                return replace(blank, detail="GPTQ moves weights further by design")
            return replace(blank, status="wrong", detail=beyond, partners=names)
        if "Convolution" in weight.reader.type and self._originals.has_batch_norms:
            return replace(blank, detail="each filter is the reference's times a factor: a batch norm may be folded in")
        self._note_readers(weight, feeders, True)
        if weight.reader.type in ("MatMul", "Multiply"):
            self._factors[weight.reader] = _Factors(weight.name, factors, share)
        if weight.reader.type == "Add" and self._follows_its_matrix(weight, factors, share):
            return replace(blank, status="rescaled", detail="scaled with its matrix")
        if least.max() <= greatest.min():
            detail = f"it is the reference's times {(least.max() + greatest.min()) / 2:.4g}"
        else:
            ends = f"{factors.min():.3g} to {factors.max():.3g}"
            detail = beyond if weight.is_vector else f"its rows are the reference's times {ends}"
        return replace(blank, status="wrong", detail=detail, partners=names)

    def _feeders(self, weight: Weight) -> list[_Factors]:
        if weight.reader.type != "MatMul" or weight.type.rank != 2:
            return []
        width = weight.type.shape[not weight.is_transposed]
        found = (self._factors.get(port.node) for port in scaling_ports(weight.reader.inputs[0]))
        return [one for one in found if one and one.values.size == width]

    def _follows_its_matrix(self, bias: Weight, factors: np.ndarray, doubt: np.ndarray) -> bool:
        matrix = self._factors.get(bias.reader.data_inputs[0].node)
        if matrix is None or matrix.values.shape != factors.shape:
            return False
        # A bias of zero shows no factor.
        near = np.abs(factors / matrix.values - 1) <= matrix.doubt + doubt
        return bool((near | (bias.dequantise().reshape(-1) == 0)).all())

    def _note_readers(self, weight: Weight, feeders: list[_Factors], takes_back: bool) -> None:
        for feeder in feeders:
            self._readers.setdefault(feeder.name, {})[weight.name] = takes_back

    def _settled(self, name: str) -> WeightVerdict:
        """A scale cancels if every matrix that reads it takes it back, and is itself sound."""
        verdict, readers = self._verdicts[name], self._readers.get(name, {})
        if verdict.status != "wrong" or not readers:
            return verdict
        partners = (*verdict.partners, *readers)
        if all(back and self._settled(reader).status != "wrong" for reader, back in readers.items()):
            return replace(verdict, status="rescaled", detail=f"{_NEAREST}, with scales that cancel", partners=partners)
        return replace(verdict, detail=f"{verdict.detail}, and no later layer makes up for that", partners=partners)


def _of_experts(weight: Weight, original: Original, verdict: WeightVerdict) -> WeightVerdict:
    """Say which experts of a stack are wrong, unless all are."""
    stored, wrong = weight.rounded(), dict[int, str]()
    for expert, theirs in enumerate(original.values):
        rows, slack = slice(expert, expert + 1), original.slack
        low, high = (side.reshape(theirs.shape) for side in stored.cells(rows))
        slack = slack if isinstance(slack, float) else slack[expert]
        if off := np.count_nonzero(~((low - slack <= theirs) & (theirs <= high + slack))):
            least, greatest = row_factors(*(one.reshape(1, -1) for one in (low - slack, high + slack, theirs)))
            scaled = f"it is the reference's times {(least[0] + greatest[0]) / 2:.4g}"
            wrong[expert] = scaled if least <= greatest else f"{off:,} values are more than half a step off"
    if not 0 < len(wrong) < len(original.values):
        return verdict
    first, detail = next(iter(wrong.items()))
    more = f"; {counted(len(wrong) - 1, 'more expert')} of {len(original.values)} too" * (len(wrong) > 1)
    return replace(verdict, experts=(*wrong,), detail=f"in expert {first}, {detail}{more}")


def _is_rounded_twice(weight: Weight, original: Original, fit: Misfit) -> bool:
    """GenAI rounds each block's offset to a whole step, after a quantiser that need not take the nearest level."""
    if (steps := weight.steps()) is None:
        return False
    once = np.sqrt(np.mean(np.square(steps), dtype=np.float64) / 12 * fit.size)
    size = np.sqrt(sum(float(np.vdot(row, row)) for row in (one.astype(np.float32) for one in original.values)))
    return bool(fit.error * size <= 2 * once)


def _misfit(weight: Weight, original: Original) -> Misfit:
    stored = weight.rounded()
    slack = original.slack if isinstance(original.slack, float) else original.slack.reshape(stored.codes.shape)
    return misfit(stored, original.values.reshape(stored.codes.shape), slack)


def _by_output(weight: Weight, values: np.ndarray) -> np.ndarray:
    """Return values in the weight's layout as one row for each output channel."""
    values = values.reshape(weight.type.shape)
    if weight.is_vector:
        return values.reshape(-1, 1)
    return values.T if weight.is_transposed and values.ndim == 2 else values.reshape(len(values), -1)


def _as_stored(weight: Weight, rows: np.ndarray) -> np.ndarray:
    turned = weight.is_transposed and weight.type.rank == 2
    return (rows.T if turned else rows).reshape(weight.type.shape).astype(np.float32)
