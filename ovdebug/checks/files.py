"""Checking a live tensor against a reference file, and assigning the reference to it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ovdebug.checks.comparison import Comparison, compare_views
from ovdebug.checks.precision import unit
from ovdebug.checks.tolerance import Tolerance, choose_tolerance
from ovdebug.errors import OvdebugError
from ovdebug.files import StrPath
from ovdebug.formats.registry import conformed, read, read_for, shaped_like, wanted_of
from ovdebug.formats.stored import Stored
from ovdebug.tensors import convert
from ovdebug.tensors.elements import ELEMENT_TYPES
from ovdebug.tensors.view import View
from ovdebug.text import print_text, visible

Opener = Callable[[View | None], Stored]


def compare_stored(
    actual: View | Stored, expected: Stored, *, rtol: float | None = None, atol: float | None = None
) -> Comparison:
    """Compare a tensor with one from a file, allowing for what a file does not record."""
    a = actual if isinstance(actual, Stored) else Stored(actual)
    typed = [side.view.element for side in (a, expected) if side.has_type]
    if not typed:
        # Text does not say how precise its source was, and models seldom compute in more than f32.
        is_float = "float" in (a.view.element.kind, expected.view.element.kind)
        typed = [ELEMENT_TYPES["f32"] if is_float else a.view.element]
    if rtol is None and atol is None and _are_whole(a, expected):
        return compare_views(a.view, expected.view, Tolerance(0.0, 0.0, "whole numbers in text"))
    texts = [side.rounding for side in (a, expected) if side.rounding]
    result = compare_views(a.view, expected.view, choose_tolerance(typed[0], typed[-1], rtol, atol, texts))
    if rtol is None and atol is None and result and result.max_abs >= 1 and _whole_ones_differ(a, expected):
        return compare_views(a.view, expected.view, Tolerance(0.0, 0.5, "whole numbers in text"))
    return result


def compare_recorded(actual: View, recorded: View, *, rtol: float | None, atol: float | None) -> Comparison:
    """Compare a tensor with an earlier one of its own. A fall to a coarser type is a difference, not a tolerance."""
    element = recorded.element
    # A .npy file holds bf16 as f32.
    was_bf16 = (actual.element.name, element.name) == ("bf16", "f32") and all(
        (values.astype(actual.element.dtype) == values).all() for values in recorded.chunks()
    )
    element = actual.element if was_bf16 else element
    return compare_views(actual, recorded, choose_tolerance(element, element, rtol, atol))


def _are_whole(*sides: Stored) -> bool:
    """Whether a file without a type holds whole numbers, such as ids, to their last digit, and its partner does too."""
    return _may_be_ids(*sides) and all(
        (_whole(side, values) | ~np.isfinite(values)).all()
        for side in sides
        if side.view.element.kind == "float"
        for values in side.view.chunks()
    )


def _whole_ones_differ(actual: Stored, expected: Stored) -> bool:
    """Whether a table of ids and fractions differs in an id."""
    pieces = zip(actual.view.chunks(), expected.view.chunks(), strict=True)
    return _may_be_ids(actual, expected) and any(
        (_whole(actual, a) & _whole(expected, e) & (a != e)).any() for a, e in pieces
    )


def _may_be_ids(*sides: Stored) -> bool:
    elements = [side.view.element for side in sides]
    if all(side.has_type for side in sides) or all(element.kind != "float" for element in elements):
        return False
    return not any(one.kind == "string" or (one.kind == "float" and one.bits < 32) for one in elements)


def _whole(side: Stored, values: np.ndarray) -> np.ndarray:
    if side.view.element.kind != "float":
        return np.ones(values.shape, bool)
    # Beyond this, a float or its text no longer tells neighbours apart.
    largest = 1 / max(side.rounding.rtol if side.rounding else 0.0, unit(side.view.element.name))
    return (values == np.trunc(values)) & (np.abs(values) <= largest)


def open_pair(actual: Opener, expected: Opener) -> tuple[Stored, Stored]:
    """Open two stored tensors. One that cannot be read alone, such as raw bytes, is told of the other."""
    try:
        a = actual(None)
    except OvdebugError as alone:
        try:
            e = expected(None)
        except OvdebugError:
            raise alone from None
        return actual(e.view), e
    return a, expected(a.view if a.has_shape or a.has_type else None)


def compare_files(
    actual: StrPath,
    expected: StrPath,
    name: str | None,
    dtype: Any,
    shape: tuple[int, ...] | None,
    layout: tuple[int, ...] | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> Comparison:
    """Compare two files, as `open_files` reads them."""
    return compare_stored(*open_files(actual, expected, name, dtype, shape, layout), rtol=rtol, atol=atol)


def open_files(
    actual: StrPath,
    expected: StrPath,
    name: str | None,
    dtype: Any,
    shape: tuple[int, ...] | None,
    layout: tuple[int, ...] | None,
) -> tuple[Stored, Stored]:
    """Open two files. One that records no type or no shape takes the given one, or else the other's."""
    given = wanted_of(name, dtype, shape, layout)
    a, e = open_pair(
        lambda like: read(actual, replace(given, like=like)), lambda like: read(expected, replace(given, like=like))
    )

    def completed(path: StrPath, stored: Stored, other: Stored) -> Stored:
        # What is given describes the file that lacks it. Converting the other too would hide how they differ.
        wanted = replace(given, like=other.view if other.has_shape else None)
        if stored.has_type and (not other.has_type or other.view.element is given.element):
            wanted = replace(wanted, element=None)
        if stored.has_shape and not other.has_shape:
            wanted = replace(wanted, shape=None, layout=None)
        return conformed(path, stored, wanted)

    if layout is not None and a.has_shape and e.has_shape:
        raise OvdebugError(f"--layout describes a file without a shape, but {actual} and {expected} have one. Drop it.")
    a, e = completed(actual, a, e), completed(expected, e, a)
    if not (a.has_shape and a.has_rank) and e.has_shape:
        a = shaped_like(a, e.view)
    elif not (e.has_shape and e.has_rank):
        e = shaped_like(e, a.view)
    return a, e


def read_tensor(
    path: StrPath,
    tensor: Any,
    assign: bool = False,
    *,
    name: str | None = None,
    dtype: Any = None,
    layout: Sequence[int] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Comparison:
    """Compare a tensor with a reference file and print the result. Only then, if asked, assign the reference.

    `name`, `dtype` and `layout` describe the file, as for `load`. What it does not record is taken from the tensor.
    """
    actual = convert.as_view(tensor)
    reference = read_for(path, actual, name, dtype, layout)
    result = compare_stored(actual, reference, rtol=rtol, atol=atol)
    print_text(f"{visible(str(path))}: {result}")
    if assign:
        try:
            convert.assign(tensor, reference.view)
        except OvdebugError as error:
            raise OvdebugError(f"{path} was not assigned, and the tensor is unchanged. {error}") from error
        print_text("  assigned the reference to the tensor")
    return result
