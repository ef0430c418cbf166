"""An edited model in a scratch folder, beside the original's weights."""

from pathlib import Path

from ovdebug.experiments.data import Setup
from ovdebug.experiments.lab import Lab
from ovdebug.graph.edits import Edit, write_edited
from ovdebug.graph.extraction import Parts
from ovdebug.kinds.text.baseline import LOADING, try_model
from ovdebug.releases.release import Release


def edited_copy(lab: Lab, parts: Parts, edit: Edit, release: Release | None, is_plain: bool) -> Path:
    """Return its XML. A language model gets the tokenizer that the release was given for the original."""
    xml = parts.graph.path
    assert xml is not None
    if release and not is_plain:
        xml = Path(lab.compute(LOADING, try_model, Setup("LLMPipeline", str(xml), release=release))[1], xml.name)
    write_edited(parts, edit, edited := lab.model_copy(xml, alone=is_plain))
    return edited
