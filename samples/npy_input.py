"""How do I feed a .npy file to a model?"""

import tempfile
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as ops

import ovdebug as od

x = ops.parameter([2, 3], ov.Type.f32, name="x")
request = ov.Core().compile_model(ov.Model([ops.relu(x)], [x]), "CPU").create_infer_request()

with tempfile.TemporaryDirectory() as folder:
    # Big-endian and in Fortran order: ov.Tensor(np.load(...)) would give wrong values without an error.
    np.save(Path(folder, "x.npy"), np.asfortranarray([[1, -2, 3], [-4, 5, -6]], dtype=">f4"))
    request.set_tensor("x", od.from_npy(Path(folder, "x.npy")))

request.infer()
od.print_tensor("relu(x)", request.get_output_tensor())
