"""What is in this tensor?"""

import numpy as np

import ovdebug as od

hidden = od.to_tensor(np.random.default_rng(0).normal(size=(1, 12, 576)), "bf16")
od.print_tensor("hidden", hidden)  # hidden.data would show these bits as float16.
od.print_array(od.ramp(100, "u4"), "codes")

scores = np.array([[0.5, -np.inf], [np.nan, 2.0]], np.float32)
od.print_expr(scores * 2)
