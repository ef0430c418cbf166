"""Checking a live tensor against a reference file, and assigning the reference to it."""

from typing import Any

from ovdebug.checks.comparison import Comparison, compare_views
from ovdebug.checks.tolerance import choose_tolerance
from ovdebug.errors import OvdebugError
from ovdebug.files import StrPath
from ovdebug.formats.registry import read_as, read_for, shaped_like
from ovdebug.formats.stored import Stored
from ovdebug.tensors import convert
from ovdebug.tensors.view import View
from ovdebug.text import visible


def compare_stored(
    actual: View, expected: Stored, *, rtol: float | None = None, atol: float | None = None
) -> Comparison:
    """Compare a tensor with one from a file, allowing for what the file does not record."""
    element = expected.view.element if expected.has_type else actual.element
    return compare_views(actual, expected.view, choose_tolerance(actual.element, element, rtol, atol))


def compare_files(
    actual: StrPath,
    expected: StrPath,
    name: str | None,
    dtype: Any,
    shape: tuple[int, ...] | None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> Comparison:
    """Compare two files. One that records no shape takes the other's."""
    a, e = (read_as(path, name, dtype, shape) for path in (actual, expected))
    a, e = (a if a.has_shape else shaped_like(a, e.view)), (e if e.has_shape else shaped_like(e, a.view))
    return compare_stored(a.view, e, rtol=rtol, atol=atol)


def read_tensor(
    path: StrPath, tensor: Any, assign: bool = False, *, rtol: float | None = None, atol: float | None = None
) -> Comparison:
    """Compare a tensor with a reference file and print the result. Only then, if asked, assign the reference."""
    actual = convert.as_view(tensor)
    reference = read_for(path, actual)
    result = compare_stored(actual, reference, rtol=rtol, atol=atol)
    print(f"{visible(str(path))}: {result}")
    if assign:
        try:
            convert.assign(tensor, reference.view)
        except OvdebugError as error:
            raise OvdebugError(f"{path} was not assigned, and the tensor is unchanged. {error}") from error
        print("  assigned the reference to the tensor")
    return result
