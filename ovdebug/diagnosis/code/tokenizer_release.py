"""Does a crash come from a tokenizer that is newer than the release that loads it?"""

from dataclasses import replace
from pathlib import Path

from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.proof import Proof
from ovdebug.errors import OvdebugError
from ovdebug.experiments.channel import WorkerDied
from ovdebug.experiments.data import Setup
from ovdebug.experiments.lab import Lab
from ovdebug.kinds.text.baseline import try_model
from ovdebug.models.tokenizers import too_new
from ovdebug.releases.release import Release, loaded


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

    evidence = [f"openvino-tokenizers {made} made it. Under {release.name}, the process died of {death.how} in it."]
    warned = list(lab.warnings)
    try:
        after = crashes("Trying the tokenizer converted again", replace(release, converts=True))
    except OvdebugError as error:
        proof, evidence = None, [*evidence, f"No other could be tried. {error}"]
    else:
        control = crashes("Loading the tokenizer again", release, 1)
        proof = Proof.of_signs("converting it again", "loading it again", True, after, control)
        evidence.append(f"Converted again by {release.name}, it {'still crashes' if after else 'works'}.")
    lab.warnings = warned
    return Finding(
        "crash",
        f"the tokenizer is too new for OpenVINO {release.name}",
        tuple(evidence),
        f"Upgrade to {made}, or run `convert_tokenizer SOURCE --with-detokenizer -o FOLDER` under {release.name}.",
        proof=proof,
        setting="tokenizer",
        origin="export",
        fix={"tokenizer": f"converted by {release.name}"} if proof and proof.holds else None,
    )
