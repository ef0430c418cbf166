"""`Text2VideoPipeline`: the pipeline that draws, with frames. Its original model is run where that is LTX-Video."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from ovdebug.experiments.data import Call, Native
from ovdebug.graph.ir import Graph
from ovdebug.kinds.image import Image
from ovdebug.kinds.kind import PipelineStep
from ovdebug.kinds.staged.data import Flow, Outcome
from ovdebug.models.exports import MAIN_IR, Export
from ovdebug.models.pipelines import VIDEO
from ovdebug.runners.pipelines.ends import Pass

# So many frames of a video are shown.
_SHOWN = 4
_LTX = {"num_inference_steps": 50, "guidance_scale": 7.5, "height": 512, "width": 704, "num_frames": 161}


class Video(Image):
    pipeline = VIDEO
    config = "VideoGenerationConfig"
    steps: ClassVar = (*Image.steps[:-1], PipelineStep("video", "the video"))
    denoiser: ClassVar = "transformer"
    shape: ClassVar = ("num_videos_per_prompt", "num_frames", "height", "width", "guidance_scale")
    further: ClassVar = ("frame_rate", "guidance_rescale", "max_sequence_length")
    defaults: ClassVar = {"LTXPipeline": _LTX}

    def captured(self, call: Call, result: Any) -> Outcome:
        return Outcome(np.asarray(result.fields["video"]) if isinstance(result, Native) else None)

    def pictures(self, request: Call, flow: Flow, files: Mapping[str, Any]) -> dict[str, np.ndarray]:
        if (values := flow.outcome.values) is None or values.ndim != 5:
            return {}
        places = np.unique(np.linspace(0, values.shape[1] - 1, _SHOWN).astype(int))
        return {"Frames of the generated video": np.concatenate([*values[0, places]], axis=1)}

    def _as_genai_feeds(self, passes: list[Pass], export: Export) -> list[Pass]:
        """An export may take a timestep for each token."""
        dims = Graph.read(export.folder / self.denoiser / MAIN_IR).inputs["timestep"].op.get_partial_shape()

        def widened(one: Pass) -> Pass:
            times = np.full(one.inputs["hidden_states"].shape[: len(dims)], one.inputs["timestep"].flat[0])
            return replace(one, inputs=one.inputs | {"timestep": times})

        return [widened(x) if x.model == self.denoiser else x for x in super()._as_genai_feeds(passes, export)]
