"""One file that holds a whole report, and asks nothing of the network."""

import base64
import hashlib
import math
import sys
from dataclasses import asdict
from typing import Any

import ml_dtypes
import numpy as np
from markupsafe import Markup

from ovdebug.diagnosis.result import StepDetail, TokenFit
from ovdebug.files import StrPath, write_text
from ovdebug.report.html.content import LayerRow, Page
from ovdebug.report.html.rendering import KL_SHADES, figure, templates
from ovdebug.shell import for_a_shell
from ovdebug.text import visible

# Neighbouring steps share a cell of the heat map where the page would otherwise grow beyond 5 MB.
_PAGE_BYTES, _LAYER_BYTES, _STEP_BYTES, _CELL_BYTES = 4_800_000, 800, 500, 8 / 3
_LEAST_CELLS = 100_000


def write_page(path: StrPath, page: Page, private: bool = False) -> None:
    """Write a page. Unless it is private, it has this process's command line as the way to repeat the run."""
    environment = templates()
    shell, command = for_a_shell(["ovdebug", *sys.argv[1 : 2 if private else None]])
    script, style = (_asset(name) for name in ("page.js", "page.css"))
    html = environment.get_template("page.html").render(
        page=page,
        data=_data(page),
        script=script,
        style=style,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        command=command,
        shell=shell,
        shades=KL_SHADES,
    )
    write_text(path, html)


def _asset(name: str) -> Markup:
    environment = templates()
    assert environment.loader is not None
    return Markup(environment.loader.get_source(environment, name)[0].replace("\r\n", "\n"))


def _data(page: Page) -> dict[str, Any]:
    maps = {"accumulated": [layer.accumulated for layer in page.layers]}
    if own := [layer.own for layer in page.layers if layer.own is not None]:
        maps["own"] = own
    room = (_PAGE_BYTES - len(page.layers) * _LAYER_BYTES - len(page.steps) * _STEP_BYTES) / _CELL_BYTES
    shared = math.ceil(len(maps) * len(page.layers) * len(page.steps) / max(room, _LEAST_CELLS)) or 1
    starts = range(0, len(page.steps), shared)
    names = [layer.name for layer in page.layers]
    return {
        "sides": page.sides,
        "choices": {step: _choice(detail) for step, detail in page.choices.items()},
        "fits": [_fit(one) for text in page.texts[:1] for one in text.fits],
        "layers": [*map(_layer, page.layers)],
        "steps": [[page.steps[start], page.steps[min(start + shared, len(page.steps)) - 1]] for start in starts],
        "errors": {kind: _packed(np.array(rows), starts) for kind, rows in maps.items()} if page.steps else {},
        "focus": names.index(page.focus) if page.focus in names else None,
    }


def _choice(detail: StepDetail) -> list[Any]:
    tops = detail.actual, detail.expected
    return [figure(detail.kl), *([[one.token_id, one.text, f"{one.probability:.1%}"] for one in top] for top in tops)]


def _fit(fit: TokenFit) -> str:
    if not fit.lead:
        return "This is the model's likeliest token."
    lead = f"The model prefers '{fit.best}' by {fit.lead:.2g} logits; rounding could explain at most {fit.slack:.1g}."
    return lead + (f" {fit.rule} rules this token out." if fit.rule and fit.rule != "do_sample" else "")


def _layer(layer: LayerRow) -> dict[str, Any]:
    return {
        "name": visible(layer.name),
        "limit": _number(layer.limit),
        "peak": _number(layer.peak),
        "flagged": layer.flagged,
        "where": layer.where,
        "profile": layer.profile and asdict(layer.profile),
    }


def _number(value: float | None) -> str:
    """Return what JavaScript's Number() reads, since JSON has neither NaN nor Infinity."""
    return "NaN" if value is None else f"{value:.5g}".replace("inf", "Infinity")


def _packed(errors: np.ndarray, starts: range) -> str:
    """Return the worst error of each cell as bf16, which has two digits and the whole range."""
    with np.errstate(all="ignore"):
        pooled = np.fmax.reduceat(errors, starts, axis=1).astype(ml_dtypes.bfloat16)
    return base64.b64encode(pooled.view(np.uint16).astype("<u2").tobytes()).decode()
