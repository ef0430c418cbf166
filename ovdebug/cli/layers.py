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
        str | None, typer.Option(metavar="LAYER", help="Preview this layer's weight, dequantised.")
    ] = None,
    reference: Annotated[
        str | None, typer.Option(metavar="REF", help="Compare --weight with that of an export or of its source.")
    ] = None,
    weights: options.Weights = None,
    as_json: options.Json = False,
) -> None:
    """List a model's layers with their shapes, weight types and quantisation."""
    from ovdebug.graph.ir import read_graphs
    from ovdebug.graph.layers import choose_among
    from ovdebug.graph.weights import find_weights
    from ovdebug.models.exports import find_export
    from ovdebug.report.tables import table
    from ovdebug.runners.plain import type_text

    with progress() as doing:
        export = find_export(model, weights, doing)
    if weight is not None:
        return _show_weight(export, weight, reference, as_json)
    if reference is not None:
        raise OvdebugError("--reference compares one weight. Choose it with --weight LAYER.")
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
    from ovdebug.checks.comparison import compare
    from ovdebug.graph.weights import weight_matrix
    from ovdebug.models.references import resolve_reference
    from ovdebug.runners.references import reference_matrix
    from ovdebug.tensors.preview import preview

    described, values = weight_matrix(export, name)
    shown = preview(values, name)
    result = None if reference is None else compare(values, reference_matrix(resolve_reference(reference), name))
    if as_json:
        show_json({"stored": str(described), "preview": shown, "comparison": result})
    else:
        show_text(f"stored as {described}\n{shown}" + ("" if result is None else f"\n{result}"))
    raise typer.Exit(0 if result is None or result else 1)
