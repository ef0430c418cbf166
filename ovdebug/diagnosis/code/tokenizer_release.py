"""Does a crash come from a tokenizer that is newer than the release that loads it?"""

from dataclasses import dataclass, replace
from pathlib import Path

from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.proof import test
from ovdebug.errors import OvdebugError
from ovdebug.experiments.channel import WorkerDied
from ovdebug.experiments.data import Setup
from ovdebug.experiments.lab import Lab
from ovdebug.kinds.text.baseline import try_model
from ovdebug.models.tokenizers import too_new
from ovdebug.releases.release import Release, loaded


@dataclass(frozen=True)
class NewerTokenizer:
    """The release that `made` it, the one that it killed and `how`, and the `error` of converting it again."""

    made: str
    release: str
    how: str
    error: str | None


def ask(lab: Lab, setup: Setup, death: WorkerDied) -> Finding | None:
    """The worker has died as it loaded this setup's tokenizer."""
    release, path = setup.release or Release(loaded(), converts=False), Path(setup.model)
    if release.converts or not (made := too_new(path if path.is_dir() else path.parent, release.number)):
        return None

    def crashes(doing: str, under: Release, attempt: int = 0) -> bool:
        try:
            lab.compute(doing, try_model, Setup("LLMPipeline", setup.model, release=under), attempt)
        except WorkerDied:
            return True
        return False

    warned, proof, failure = list(lab.warnings), None, None
    try:
        after = crashes("Trying the tokenizer converted again", replace(release, converts=True))
    except OvdebugError as error:
        failure = str(error)
    else:
        control = crashes("Loading the tokenizer again", release, 1)
        proof = test(bool, True, ("converting it again", after), ("loading it again", control))
    lab.warnings = warned
    facts = NewerTokenizer(made, release.name, death.how, failure)
    fix = {"tokenizer": f"converted by {release.name}"} if proof and proof.holds else None
    return Finding("crash", facts, proof=proof, setting="tokenizer", origin="export", fix=fix)
