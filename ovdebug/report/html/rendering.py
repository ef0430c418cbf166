"""The templates. Whatever is put into one is escaped."""

import math
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from ovdebug.report.html.exhibits import views
from ovdebug.text import counted, visible

# The KL, in nats, at which a token's colour gets one shade deeper.
KL_SHADES = (0.001, 0.01, 0.1, 1.0)
_KL_MEANING = "KL is how far the model's next-token probabilities are from the reference's, in nats: 0 if equal."


@cache
def templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("ovdebug.report.html"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Escaping stops markup, but not a character that hides text or reverses its order.
        finalize=lambda value: visible(value, keep="\n\t") if type(value) is str else value,
    )
    environment.filters.update(figure=figure, shade=shade, counted=counted, views=views)
    environment.globals["kl_meaning"] = _KL_MEANING
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment


def figure(value: float | None, digits: int = 3) -> str:
    return "unknown" if value is None else f"{value:.{digits}g}"


def shade(kl: float) -> int:
    """Return how deep a token's colour is. A KL that is no number comes from NaN logits, which is the worst."""
    return len(KL_SHADES) if math.isnan(kl) else sum(kl >= limit for limit in KL_SHADES)
