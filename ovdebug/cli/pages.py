"""`--html`. The renderer is imported only when a page is asked for."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from ovdebug.errors import OvdebugError
from ovdebug.report.console import say

if TYPE_CHECKING:
    from ovdebug.checks.comparison import Comparison
    from ovdebug.diagnosis.result import Diagnosis
    from ovdebug.report.html.content import Page
    from ovdebug.sweep.result import CheckResult
    from ovdebug.traces.results import Diff


def check_path(path: Path | None) -> Path | None:
    """Refuse a bad FILE before the work is done. `compare --html a.npy b.npy c.npy` must not replace a.npy."""
    if path is not None and (path.is_dir() or (path.exists() and path.suffix.lower() not in (".html", ".htm"))):
        raise OvdebugError(f"{path} exists and is not an HTML file. Give --html a name such as report.html.")
    return path


def write_diagnosis(path: Path, result: "Diagnosis", private: bool) -> None:
    from ovdebug.diagnosis.outputs.private import redacted
    from ovdebug.report.html.diagnoses import diagnosis_page

    _write(path, diagnosis_page(redacted(result) if private else result), private)


def write_check(path: Path, result: "CheckResult") -> None:
    from ovdebug.report.html.diagnoses import check_page

    _write(path, check_page(result))


def write_diff(path: Path, result: "Diff") -> None:
    from ovdebug.report.html.comparisons import diff_page

    _write(path, diff_page(result))


def write_files(path: Path, result: "Comparison", files: tuple[Path, Path], *described: Any) -> None:
    from ovdebug.checks.files import open_files
    from ovdebug.report.html.comparisons import files_page

    actual, expected = open_files(*files, *described)
    _write(path, files_page(result, files, (actual.view, expected.view)))


def _write(path: Path, page: "Page", private: bool = False) -> None:
    from ovdebug.report.html.page import write_page

    write_page(path, page, private)
    say(f"wrote {path}")
