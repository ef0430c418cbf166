"""Build our recipe and NNCF's for one budget, and measure both. One model is in memory at a time.

1. transformers answers each prompt greedily in f32, with up to 32 tokens. The logits go to disk.
2. NNCF rounds every weight to the 4-bit type and group size that `MODEL` has.
3. Each weight gets a gate that moves it from its true value (0) to its rounded one (1). KL is close to quadratic in the
   gates, so its slopes at 1/2 add up to its value at 1, and one backward pass gives every weight's share.
4. Our recipe gives 8 bits to the weights with the largest share per added byte, until the budget is spent.
5. NNCF's recipe uses `ratio` with the same text as its data set, and its default sensitivity metric. Two trial builds
   bring the ratio close to the budget.
6. Each script is run, with `scale_estimation`, and its model decodes the unseen replies on CPU with default settings
   and the reference's tokens forced. The unseen prompts decide the winner and nothing else.

- Only the matrices of linear modules are ranked. Fused experts and a head tied to the embedding are not.
- AWQ, GPTQ and 8-bit choices in `MODEL` are not carried over. Such a model may win as it is.
- One model is loaded at a time. The largest is the original model in f32, with the activations of a backward pass.
- The temporary folder takes three compressed copies and the fp32 export. For a Hugging Face id, that export stays in
  ovdebug's cache instead.
"""

import gc
import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ovdebug.errors import OvdebugError, require_hf
from ovdebug.files import StrPath
from ovdebug.graph.ir import Graph
from ovdebug.graph.language import require_language_model
from ovdebug.graph.weights import find_weights
from ovdebug.models.exports import MAIN_IR, Export, find_export
from ovdebug.models.hub import Progress, is_hub_id
from ovdebug.models.references import is_original
from ovdebug.recipe import choosing
from ovdebug.recipe.measuring import file_bytes, leads_clearly, measure
from ovdebug.recipe.prompts import split_prompts
from ovdebug.recipe.results import Recipe
from ovdebug.recipe.scripts import Script
from ovdebug.runners.pytorch.costs import CostedReply, record_replies
from ovdebug.runners.pytorch.language import Transformers
from ovdebug.scratch import discard
from ovdebug.text import byte_size, counted, listing

_REPLY_TOKENS = 32


def find_recipe(
    model: StrPath,
    reference: StrPath | None = None,
    *,
    budget: float = 7.0,
    prompts: Sequence[str] | None = None,
    weights: str | None = None,
    progress: Progress | None = None,
) -> Recipe:
    """Find the NNCF recipe that brings a 4-bit model nearest to its original for `budget` percent more bytes.

    `model` is an export, or a Hugging Face id, which is then exported as int4 and is its own `reference`. Every third
    of `prompts` is kept unseen, to measure on. The result's `script` is the winner's recipe.
    """
    require_hf("Finding a recipe", "nncf", "optimum", "torch", "transformers")
    if not 0 <= budget < math.inf:
        raise OvdebugError(f"The budget is the percentage by which the model may grow: 0 or more, not {budget:g}.")
    doing = progress or (lambda _: None)
    seen, unseen = split_prompts(prompts)
    export = find_export(model, weights or ("int4" if is_hub_id(model) else None), progress)
    script = _plain_script(export, reference)
    with tempfile.TemporaryDirectory(prefix="ovdebug-recipe-", ignore_cleanup_errors=True) as work:
        doing(f"Answering {len(seen) + len(unseen)} prompts with transformers")
        replies = _record(export, script.original, [*seen, *unseen], Path(work))
        limit = int(file_bytes(export) * (1 + budget / 100))
        return _contest(export, script, limit, replies[: len(seen)], replies[len(seen) :], Path(work), doing)


def _plain_script(export: Export, reference: StrPath | None) -> Script:
    """Return the recipe that gives every weight the model's 4-bit format, without data."""
    graph = Graph.read(export.xml)
    require_language_model(graph)
    export.require_tokenizer()
    options = choosing.compression_options(find_weights(graph), export.name)
    original = export.hub_id if reference is None else reference
    if original is None or not is_original(original):
        problem = "none was given" if original is None else f"{original} is not one"
        raise OvdebugError(
            f"A recipe starts from the original model of {export.name}, and {problem}. "
            "Give its Hugging Face id, or a folder that transformers saved, as --reference."
        )
    hints = graph.model.get_rt_info("runtime_options").value if graph.model.has_rt_info("runtime_options") else {}
    # The script may be run from anywhere.
    name = str(original if is_hub_id(original) else Path(original).resolve())
    return Script(name, options, {key: str(getattr(value, "value", value)) for key, value in hints.items()})


def _record(export: Export, original: str, prompts: Sequence[str], work: Path) -> list[CostedReply]:
    reference = Transformers(original)
    choosing.require_original(reference, find_weights(Graph.read(export.xml)), export.name)
    return record_replies(reference, prompts, _REPLY_TOKENS, work)


def _contest(
    export: Export,
    plain: Script,
    limit: int,
    seen: list[CostedReply],
    unseen: list[CostedReply],
    work: Path,
    doing: Progress,
) -> Recipe:
    def begin(step: str) -> None:
        # Models of torch and of OpenVINO hold cycles, and the next one must not be loaded beside them.
        gc.collect()
        doing(step)

    begin("Measuring the model as it is")
    measured = {"plain": measure("plain", export, unseen)}
    begin(f"Exporting {plain.original} as fp32")
    fp32 = plain.export(work / "fp32")
    # The model's own weights may be rescaled by AWQ or have 8 bits already, so the ranking rounds them afresh.
    begin("Rounding every weight to 4 bits")
    rounded = find_export(plain.build(fp32, work / "rounded"))
    if (room := limit - file_bytes(rounded)) < 0:
        raise OvdebugError(
            f"With 4 bits throughout, {plain.original} takes {byte_size(file_bytes(rounded))}, more than the budget of "
            f"{byte_size(limit)}. Raise the budget."
        )
    begin(f"Ranking the weights on {len(seen)} prompts")
    found = find_weights(Graph.read(rounded.xml))
    costs = choosing.spend(choosing.rank(Transformers(plain.original), found, seen), room)
    nodes = {name: weight.reader.name for name, weight in find_weights(Graph.read(fp32 / MAIN_IR)).items()}
    informed = replace(plain, calibration=[reply.fed for reply in seen])

    def fits(ratio: float) -> bool:
        begin(f"Trying whether NNCF's ratio {ratio:g} fits the budget")
        trial = Path(tempfile.mkdtemp(dir=work))
        size = file_bytes(find_export(informed.with_options(ratio=ratio).build(fp32, trial / "probe")))
        discard(trial)
        return size <= limit

    small = choosing.four_bit(found)
    ratio = choosing.nncf_ratio([choosing.extra_bytes(weight) for weight in small.values()], room, fits)
    # Better scales cost no bytes. Both sides get them, so that only the choice of weights differs.
    informed = informed.with_options(scale_estimation=True)
    scripts = {
        "ours": replace(informed, keep=[nodes[cost.name] for cost in costs if cost.kept]),
        "nncf": informed.with_options(ratio=ratio),
    }
    for name, script in scripts.items():
        begin(f"Building and measuring {'our recipe' if name == 'ours' else 'the recipe that NNCF chooses'}")
        measured[name] = measure(name, find_export(script.build(fp32, work / name)), unseen)

    notes = [f"{one.name} is over the budget, so it cannot win." for one in measured.values() if one.bytes > limit]
    if unranked := sorted(small.keys() - {cost.name for cost in costs}):
        notes.append(f"{counted(len(unranked), 'weight')} could not be ranked: {listing(unranked, 3)}.")
    if measured["ours"].kl_by_prompt == measured["nncf"].kl_by_prompt:
        notes.append("The two recipes tie: at this budget they give the same result.")
    best, *others = sorted((one for one in measured.values() if one.bytes <= limit), key=lambda one: one.kl)
    return Recipe(
        model=export.name,
        reference=plain.original,
        budget_bytes=limit,
        ranking_prompts=len(seen),
        unseen_prompts=len(unseen),
        unseen_tokens=sum(len(reply.tokens) for reply in unseen),
        **measured,
        winner=best.name,
        lead_is_clear=bool(others) and leads_clearly(best, others[0]),
        weights=tuple(costs),
        notes=tuple(notes),
        script=scripts[best.name].text if best.name in scripts else None,
    )
