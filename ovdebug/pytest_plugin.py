"""Accuracy regression tests: a fixture that checks a tensor, or a whole run, against a stored reference.

pytest loads this module in every run, so the rest of ovdebug, and NumPy, are imported only when a test uses it.
"""

import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from ovdebug.traces.event import Event, Hook

_FLAG = "--ovdebug-update"
_FOLDER = "ovdebug_references"
_WROTE = "ovdebug wrote"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("ovdebug").addoption(
        _FLAG, action="store_true", help="Write the references of the ovdebug_reference fixture instead of checking."
    )


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if not config.getoption(_FLAG):
        return
    # Reports carry the paths, so that they also arrive from the workers of pytest-xdist.
    reports = [report for reports in terminalreporter.stats.values() for report in reports]
    paths = {path for report in reports for key, path in getattr(report, "user_properties", ()) if key == _WROTE}
    noun = "reference" if len(paths) == 1 else "references"
    terminalreporter.section(f"ovdebug wrote {len(paths)} {noun} and checked none")
    for path in sorted(paths):
        terminalreporter.line(path)


@pytest.fixture
def ovdebug_reference(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> "References":
    """Check a tensor (`check`) or a whole run (`run`) against a reference that --ovdebug-update stored."""
    return References(request.node, tmp_path_factory)


class References:
    """The stored references of one test, in `folder`."""

    def __init__(self, test: pytest.Item, scratch: pytest.TempPathFactory) -> None:
        from ovdebug.files import file_stem

        self.folder = test.path.parent / _FOLDER / test.path.stem / file_stem(test.nodeid.partition("::")[2])
        self._test, self._scratch = test, scratch
        self._update = test.config.getoption(_FLAG)
        self._used: set[Path] = set()

    def check(self, actual: Any, name: str = "tensor", *, rtol: float | None = None, atol: float | None = None) -> None:
        """Fail unless a tensor matches its reference, within the tolerance of the type that was recorded."""
        __tracebackhide__ = True
        from ovdebug.checks.files import compare_recorded
        from ovdebug.formats.registry import read, save
        from ovdebug.tensors.convert import as_view

        view, path = as_view(actual), self._claim(name, ".npy")
        if not self._update:
            if not (result := compare_recorded(view, read(path).view, rtol=rtol, atol=atol)):
                pytest.fail(f"{name} differs from {path}\n{result}\nIf that is intended, run pytest {_FLAG}.")
        elif not view.size or _has_nan(view):
            pytest.fail(f"{name} {'has NaN' if view.size else 'is empty'}, so it was not stored as a reference.")
        else:
            save(path, view)
            self._test.user_properties.append((_WROTE, str(path)))

    @contextmanager
    def run(
        self,
        name: str = "run",
        *,
        only: str | Iterable[str] | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        partial: bool = False,
    ) -> "Iterator[Hook]":
        """Yield a hook. After the block, fail unless it saw the reference's tokens, steps and tensors.

        `partial` accepts runs, steps and tensors that only one side has.
        """
        __tracebackhide__ = True
        from ovdebug.traces.recorder import record

        path, recorded = self._claim(name, ""), self._scratch.mktemp("ovdebug")
        with_nan: list[str] = []
        with record(recorded, only=only) as recorder:

            def hook(event: "Event") -> None:
                recorder(event)
                if self._update and not with_nan and _has_nan(event.view):
                    with_nan.append(f"{event.key!r} at step {event.step}")

            yield hook
        if with_nan:
            pytest.fail(f"{with_nan[0]} has NaN, so the run was not stored as a reference.")
        elif self._update:
            _replace_folder(path, recorded)
            self._test.user_properties.append((_WROTE, str(path)))
        elif difference := _difference(recorded, path, rtol, atol, partial):
            pytest.fail(
                f"{name} differs from {path}\n{difference}\n"
                f"This run is in {recorded}, for `ovdebug compare`. If it is right, run pytest {_FLAG}."
            )

    def _claim(self, name: str, suffix: str) -> Path:
        __tracebackhide__ = True
        from ovdebug.files import file_stem

        path = self.folder / f"{file_stem(name)}{suffix}"
        if path in self._used:
            pytest.fail(f"This test has already used the reference {name!r}. Give each check its own name.")
        self._used.add(path)
        if not self._update and not path.exists():
            pytest.fail(f"There is no reference {path}. Run pytest {_FLAG} to write it.")
        return path


def _has_nan(view: Any) -> bool:
    from ovdebug.tensors.statistics import measure

    return view.element.kind == "float" and measure(view).nan > 0


def _difference(actual: Path, expected: Path, rtol: float | None, atol: float | None, partial: bool) -> str | None:
    from ovdebug.report.traces import diff_text
    from ovdebug.traces.coverage import shared_nans
    from ovdebug.traces.diff import diff

    result = diff(actual, expected, rtol=rtol, atol=atol, partial=partial)
    ours, theirs = result.actual, result.expected
    if ours.runs != theirs.runs and not partial:
        return f"The number of generations is {ours.runs}, but the reference has {theirs.runs}."
    if not result:
        message = diff_text(result)
        if result.differs and ours.runs > 1:
            message = f"In generation {ours.run.number}: {message}"
        if ours.run.text != theirs.run.text:
            message += f"\ntext:      {ours.run.text!r}\nreference: {theirs.run.text!r}"
        return message
    # Two traces may tap other layers. Here a lost layer is a regression too.
    lost = next((run for run in (result, *result.others) if run.only_actual or run.only_expected), None)
    if lost is not None and not partial:
        return "\n".join(lost.remarks)
    if nans := shared_nans(pair.comparison for run in (result, *result.others) for pair in run.pairs):
        warnings.warn(nans, stacklevel=4)
    return None


def _replace_folder(target: Path, source: Path) -> None:
    """Copy first and swap afterwards, so that a failure leaves the earlier reference whole. Other files stay."""
    from ovdebug.traces.layout import is_part

    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        if target.is_dir():
            shutil.copytree(target, new, dirs_exist_ok=True)
        for file in list(new.iterdir()):
            if is_part(file.name):
                file.unlink()
        for file in source.iterdir():
            shutil.copyfile(file, new / file.name)
        if target.exists():
            target.rename(old)
        try:
            new.rename(target)
        except BaseException:
            if old.exists():
                old.rename(target)
            raise
