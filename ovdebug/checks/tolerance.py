"""How close two values must be."""

from collections.abc import Sequence
from dataclasses import dataclass

from ovdebug.errors import OvdebugError
from ovdebug.formats.stored import Rounding
from ovdebug.tensors.elements import ElementType

# (rtol, atol). For 16 and 8 bits, rtol is one or two steps of the type. Coarser types have no room for rounding noise.
_DEFAULTS = {
    "f64": (1e-9, 1e-12),
    "f32": (1e-5, 1e-6),
    "f16": (1e-3, 1e-5),
    "bf16": (1.6e-2, 1e-5),
    "f8e4m3": (0.0625, 2**-10),
    "f8e5m2": (0.125, 2**-17),
    "f8e8m0": (1e-5, 0.0),
    "f4e2m1": (1e-5, 1e-6),
    "nf4": (1e-5, 1e-6),
}


@dataclass(frozen=True, slots=True)
class Tolerance:
    """Values match when |actual - expected| <= atol + rtol * |expected|. `origin` says where the numbers came from."""

    rtol: float
    atol: float
    origin: str

    def __str__(self) -> str:
        limits = f"rtol={self.rtol:.3g} atol={self.atol:.3g}" if self.rtol or self.atol else "exact"
        return f"{limits} ({self.origin})"


def choose_tolerance(
    actual: ElementType, expected: ElementType, rtol: float | None, atol: float | None, texts: Sequence[Rounding] = ()
) -> Tolerance:
    """Return the given tolerance, completed with the default of the coarser type. Integers are exact by default.

    The default grows by what each of `texts` lost when it was printed.
    """
    for label, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not value >= 0:
            raise OvdebugError(f"{label} is {value}, but a tolerance must be zero or more.")
    if rtol is not None and atol is not None:
        return Tolerance(rtol, atol, "given")
    floats = [element.name for element in (actual, expected) if element.kind == "float"]
    basis = max(floats, key=_DEFAULTS.__getitem__) if actual.kind == "float" else actual.name
    default_rtol, default_atol = _DEFAULTS.get(basis, (0.0, 0.0))
    if texts and actual.kind == "float":
        default_rtol += sum(text.rtol for text in texts)
        default_atol += sum(text.atol for text in texts)
        basis += f", widened for text of {' and of '.join(dict.fromkeys(map(str, texts)))}"
    given = "rtol given, atol " if rtol is not None else "atol given, rtol " if atol is not None else ""
    return Tolerance(
        default_rtol if rtol is None else rtol, default_atol if atol is None else atol, f"{given}default for {basis}"
    )
