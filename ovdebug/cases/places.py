"""Where the models and adapters of a case are on this machine."""

from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from ovdebug.cases.folder import Entry
from ovdebug.cases.memory import fingerprint_of
from ovdebug.errors import OvdebugError
from ovdebug.files import is_remote

_IN_MEMORY = "in memory:"


@dataclass(frozen=True)
class Places:
    """`model` is the folder that the user has given, and `moved` has the path of the case that it stands for."""

    moved: dict[str, str]
    model: Path | None

    @classmethod
    def of(cls, models: set[str], model: Path | None) -> "Places":
        return cls(_moved(models, model), model)

    def find(self, path: str) -> str | None:
        """Return where a model or an adapter is now: where it was, or by its name in or beside the moved model."""
        if path in self.moved:
            return self.moved[path]
        name = PureWindowsPath(path).name
        near = [self.model / name, self.model.absolute().parent / name] if self.model else []
        places = [*([] if is_remote(path) else [Path(path)]), *near]
        return next((str(place.absolute()) for place in places if path and place.exists()), None)

    def path(self, path: object) -> str:
        if found := self.find(str(path)):
            return found
        raise OvdebugError(
            f"The case needs {path}, which is not on this machine. Give the model's folder with --model, and put "
            "adapters and a draft model in it or beside it. If the script exports the model, let it save that too."
        )


def model_of(build: Entry) -> str:
    """Return its path, or for one in memory its fingerprint, which a case of format 1 lacks."""
    return build.setup.model or f"{_IN_MEMORY}{build.arguments.get('fingerprint', '')}"


def _moved(models: set[str], model: Path | None) -> dict[str, str]:
    if model is None or not models:
        return {}
    in_memory = {one for one in models if one.startswith(_IN_MEMORY)}
    absent = {one for one in models - in_memory if is_remote(one) or not Path(one).exists()}
    same = in_memory and in_memory & {f"{_IN_MEMORY}{fingerprint_of(model)}"}
    gone = models if len(models) == 1 else same or absent | (in_memory & {_IN_MEMORY})
    if not gone and in_memory:
        raise OvdebugError(
            f"{model} is none of the models that the script gave in memory. Give the folder with the very files "
            "that it read."
        )
    if len(gone) != 1:
        raise OvdebugError(
            f"The case has {len(models)} models, of which {len(gone)} are not here, so it is unclear which --model "
            "stands for. Put all but one where the script had them."
        )
    return dict.fromkeys(gone, str(model.absolute()))
