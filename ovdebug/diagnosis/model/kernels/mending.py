"""`--fix` for a language model or a plain IR: the one edit that cured it."""

import shutil
import timeit
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from ovdebug.diagnosis.findings import Diagnosis, Finding
from ovdebug.diagnosis.job import Job
from ovdebug.diagnosis.model.kernels.twins import edited_twin
from ovdebug.diagnosis.outputs.timing import time_in_turns
from ovdebug.errors import OvdebugError, native_reason
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import Setup
from ovdebug.experiments.lab import Lab
from ovdebug.experiments.reviving import Reviver
from ovdebug.files import new_folder
from ovdebug.graph.edits import Edit
from ovdebug.graph.extraction import Parts
from ovdebug.graph.ir import Graph
from ovdebug.kinds.text.baseline import FEATURES
from ovdebug.kinds.text.requests import GREEDY
from ovdebug.releases import genai
from ovdebug.runners.devices import compile_model, plugin_properties
from ovdebug.text import counted

_RUNS_A_ROUND = 3


class ModelMender:
    """A `Mender` that makes the edit of one finding."""

    def __init__(self, lab: Lab, job: Job, finding: Finding) -> None:
        self._lab, self._job = lab, job
        self._edit = Edit.of(finding.fix or {})
        self._sent = job.sent(finding)
        self._original = Path(self._sent.model)
        self._is_plain = self._sent.inputs is not None
        self.changes = str(self._edit)

    def try_out(self) -> Diagnosis:
        parts = Parts(Graph.read(self._original))
        self._edited = edited_twin(self._lab, parts, self._edit, self._sent.setup.release, self._is_plain)
        return self._job.again(self._sent.model, self._edited)

    def measure_cost(self) -> tuple[float | None, str]:
        """Time the baseline on as many tokens as the reference has, so that both models do the same work."""
        sent, reply = self._sent, self._sent.reply
        setup = sent.setup.changed(**dict.fromkeys(FEATURES))
        inputs, tokens = (list(reply.prompt_ids), len(reply.tokens)) if reply else (sent.inputs, 0)

        def timer(model: str, attempt: int) -> list[float]:
            return self._lab.compute("Timing it", _seconds, replace(setup, model=model), inputs, tokens, attempt)

        work = counted(tokens, "token") if reply else "an inference"
        return time_in_turns(timer, sent.model, str(self._edited), work)

    def write(self, folder: Path) -> Path:
        """Files are copied, not linked, so that nothing done to the copy can reach the original."""
        original = self._original
        files = [path for path in original.parent.iterdir() if path.is_file()]
        with new_folder(folder) as draft:
            for path in files:
                if not self._is_plain or path == original.with_suffix(".bin"):
                    shutil.copyfile(path, draft / path.name)
            shutil.copyfile(self._edited, draft / original.name)
        return folder / original.name if self._is_plain else folder

    def how_it_went(self, after: Diagnosis) -> str:
        if after.expected is None:
            distance = after.distance or 0
            return f"Run untouched on {after.device}, its outputs are within {distance:.1g} of the reference's."
        if after.first_divergent_step is None:
            gives = counted(len(after.expected.tokens), "token")
        else:
            gives = f"tokens up to step {after.first_divergent_step}"
        where = f"Untapped, in your pipeline on {after.device}"
        return f"{where}, it gives the reference's {gives}; mean KL {after.mean_kl:.2g}."

    def remarks(self) -> list[str]:
        if self._edit.kind == "output":
            return ["The model's own outputs come first, and the extra ones can be ignored."]
        return []


def _seconds(bench: Bench, setup: Setup, inputs: Any, tokens: int, attempt: int) -> list[float]:
    bench.release()
    properties = Reviver(bench.kept)(setup.properties)
    try:
        if tokens:
            pipeline = genai.LLMPipeline(bench.export(setup.model).loadable, setup.device, **properties)
            settings = GREEDY | {"max_new_tokens": tokens, "ignore_eos": True}
            run = partial(pipeline.generate, ov.Tensor(np.array([inputs], np.int64)), **settings)
        else:
            graph, given = Graph.read(Path(setup.model)), plugin_properties(setup.device, properties)
            request = compile_model(graph.model, setup.device, given, setup.model).create_infer_request()
            run = partial(request.infer, [inputs[name] for name in graph.inputs])
        # The first runs choose and compile kernels.
        run()
        number = timeit.Timer(run).autorange()[0]
        return [total / number for total in timeit.repeat(run, number=number, repeat=_RUNS_A_ROUND)]
    except RuntimeError as error:
        raise OvdebugError(f"{native_reason(error)}.") from error
