"""SpeechT5's decoder keeps its dropout at inference, with other random numbers in each build. A copy has fixed ones."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ovdebug.files import link_or_copy
from ovdebug.models.exports import Export
from ovdebug.models.pipelines import DECODER_IR, speaks


def fixed_draws(units: int) -> np.ndarray:
    """Return a number from 0 to 1 for each unit. They are hundredths and a half, so 16 bits keep the same units."""
    return ((np.arange(units) * 37 % 100 + 0.5) / 100).astype(np.float32)


def with_fixed_dropout(export: Export, scratch: Path) -> Export:
    """Return an export whose runs can be compared: this one, or a copy within `scratch`."""
    if export.folder / DECODER_IR not in export.irs or not speaks(export.config):
        return export
    model = ov.Core().read_model(export.folder / DECODER_IR)
    if not (drawing := [op for op in model.get_ordered_ops() if op.get_type_name() == "RandomUniform"]):
        return export
    for op in drawing:
        draws = fixed_draws(export.config["speech_decoder_prenet_units"])
        fixed = ops.broadcast(ops.constant(draws, op.get_element_type()), op.input_value(0), name=op.friendly_name)
        ov.utils.replace_node(op, fixed)
    copy = Path(tempfile.mkdtemp(prefix="dropout-", dir=scratch))
    ov.save_model(model, copy / DECODER_IR, compress_to_fp16=False)
    for path in export.folder.iterdir():
        if path.suffix in (".xml", ".bin", ".json") and not (copy / path.name).exists():
            link_or_copy(path.resolve(), copy / path.name)
    return replace(export, folder=copy, irs=tuple(copy / xml.name for xml in export.irs))
