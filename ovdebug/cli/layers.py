"""`ovdebug layers`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from ovdebug.cli import options
from ovdebug.errors import OvdebugError
from ovdebug.report.console import progress, show_json, show_text

if TYPE_CHECKING:
    from ovdebug.models.exports import Export


def layers(
    model: options.Model,
    tap: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="List what this pattern selects. Repeatable.")
    ] = None,
    weight: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="Preview this layer's weight, or compare all that match.")
    ] = None,
    reference: Annotated[
        str | None, typer.Option(metavar="REF", help="An export or the original model, for --weight.")
    ] = None,
    weights: options.Weights = None,
    trust_remote_code: options.Trust = False,
    partial: options.Partial = False,
    as_json: options.Json = False,
) -> None:
    """List a model's layers, or compare its weights."""
    from ovdebug.graph.ir import read_graphs
    from ovdebug.graph.layers import choose_among
    from ovdebug.graph.weights import find_weights
    from ovdebug.models.exports import find_export
    from ovdebug.report.tables import table
    from ovdebug.runners.plain import type_text

    with progress() as doing:
        export = find_export(model, weights, doing)
    if weight is not None and "*" in weight:
        return _compare_weights(export, weight, reference, partial, as_json)
    if weight is not None:
        return _show_weight(export, weight, reference, as_json)
    if reference is not None:
        raise OvdebugError("--reference compares weights. Add --weight LAYER, or --weight '**' for all.")
    graphs = read_graphs(export)
    rows: list[dict[str, Any]] = []
    for label, chosen in choose_among(graphs, tap or ["**"]).items():
        found = find_weights(graphs[label])
        for layer in chosen:
            kind = found[layer.name].type if layer.name in found else None
            described = kind and {"type": kind.storage, "shape": kind.shape, "bytes": found[layer.name].nbytes}
            if kind and described and (scheme := kind.quantisation):
                described |= {"scheme": scheme.scheme, "symmetric": scheme.symmetric, "group_size": scheme.group_size}
            name = f"{label}/{layer.name}" if label else layer.name
            row = {"name": name, "type": layer.port.element, "shape": layer.port.dims, "weight": described}
            rows.append(row if as_json else row | {"weight": kind or ""})
    if as_json:
        return show_json({"layers": rows})
    lines = [(row["name"], type_text(row["type"], row["shape"]), row["weight"]) for row in rows]
    show_text(table([("layer", "output", "weight"), *lines]))


def _show_weight(export: "Export", name: str, reference: str | None, as_json: bool) -> None:
    """The exit status says whether the values are equal, and the last line whether rounding explains it if not."""
    from ovdebug.checks.comparison import compare
    from ovdebug.graph.ir import Graph
    from ovdebug.graph.originals import Originals
    from ovdebug.graph.weight_check import compare_weights
    from ovdebug.graph.weights import find_vectors, find_weights
    from ovdebug.models.references import resolve_reference
    from ovdebug.tensors.preview import text_preview
    from ovdebug.text import nearest

    graph = Graph.read(export.xml)
    if (weight := (found := find_weights(graph) | find_vectors(graph)).get(name)) is None:
        raise OvdebugError(f"No layer {name!r} has a weight. Closest: {nearest(name, found)}.")
    values = weight.dequantise().T if weight.is_transposed else weight.dequantise()
    shown, result, verdict = text_preview(values, name), None, None
    if reference is not None:
        originals = Originals(resolve_reference(reference))
        if (original := originals.of(weight)) is None:
            raise OvdebugError(f"{reference} has no weight in {name!r}. Give the model that this one was made from.")
        result = compare(values, (original.values.T if weight.is_transposed else original.values).astype("float32"))
        [verdict] = compare_weights(graph, originals, lambda one: one == name)
    if as_json:
        show_json({"stored": str(weight.type), "preview": shown, "comparison": result, "verdict": verdict})
    else:
        said = f"\n{result}\n{verdict.status}: {verdict.detail}" if verdict else ""
        show_text(f"stored as {weight.type}\n{shown}{said}")
    raise typer.Exit(0 if result is None or result else 1)


def _compare_weights(export: "Export", pattern: str, reference: str | None, partial: bool, as_json: bool) -> None:
    from ovdebug.graph.ir import Graph
    from ovdebug.graph.originals import Originals
    from ovdebug.graph.weight_check import compare_weights
    from ovdebug.graph.weights import find_vectors, find_weights
    from ovdebug.models.references import resolve_reference
    from ovdebug.report.weights import weights_document, weights_text
    from ovdebug.traces.patterns import matches, select

    if (reference := reference or export.hub_id) is None:
        raise OvdebugError("A pattern compares weights with a reference's. Add --reference REF, or name one layer.")
    graph = Graph.read(export.xml)
    select(pattern, [*find_weights(graph), *find_vectors(graph)])
    with progress() as doing:
        doing(f"Comparing the weights with those of {reference}")
        verdicts = compare_weights(graph, Originals(resolve_reference(reference)), lambda x: matches(x, [pattern]))
    if all(one.status == "unknown" for one in verdicts):
        raise OvdebugError(f"Nothing was compared: {reference} has none of these weights. Give its original model.")
    document = weights_document(verdicts, partial)
    show_json(document) if as_json else show_text(weights_text(document))
    raise typer.Exit(0 if document["close"] else 1)
