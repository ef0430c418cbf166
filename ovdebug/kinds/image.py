"""`Text2ImagePipeline`, against diffusers, from the same noise."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar
from unittest.mock import patch

import numpy as np

from ovdebug.errors import require_hf
from ovdebug.experiments.data import Call, Native, Setup, Workload
from ovdebug.experiments.describing import Describer
from ovdebug.files import native_path
from ovdebug.kinds.kind import FlagInputs, PipelineStep
from ovdebug.kinds.staged.data import CallState, Expected, Flow, Outcome
from ovdebug.kinds.staged.kind import Parts, SettingsFile, StagedKind, by_position
from ovdebug.models.exports import DIFFUSION_INDEX, Export, read_json
from ovdebug.models.pipelines import IMAGE
from ovdebug.releases import genai
from ovdebug.runners.devices import check_device, is_cpu
from ovdebug.runners.pipelines.ends import Pass
from ovdebug.runners.pytorch.language import loading
from ovdebug.runners.pytorch.parts import OriginalPart, array, calls_of, tensors
from ovdebug.tensors.convert import to_tensor

_TEXT, _UNET, _VAE = "text_encoder", "unet", "vae_decoder"
_SCHEDULER = "scheduler/scheduler_config.json"
_STABLE = {"num_inference_steps": 50, "guidance_scale": 7.5}
_SEED = 42
_DEVICES = ("text_encode_device", "denoise_device", "vae_device")


class Image(StagedKind):
    """A request has a `prompt`. The property `reshape` has the sizes that the pipeline is fixed to.

    The property `devices` has those of the text encoder, the denoiser and the VAE, where they differ. The setup's own
    device is then one of them, and a setup that is moved to another runs there whole.
    """

    pipeline = IMAGE
    config: ClassVar[str | None] = "ImageGenerationConfig"
    accumulates = True
    takes: ClassVar[tuple[str, ...]] = ("prompts",)
    batching = ("reshape", "devices")
    usage = "Give a prompt with -p."
    files = (
        SettingsFile(_SCHEDULER),
        SettingsFile(f"{_VAE}/config.json", ("scaling_factor", "shift_factor"), their_file="vae/config.json"),
    )
    steps: ClassVar[tuple[PipelineStep, ...]] = (
        PipelineStep("prompt", "the ids of the prompts"),
        PipelineStep("text encoder", models=(_TEXT, f"{_TEXT}_2", f"{_TEXT}_3")),
        PipelineStep("scheduler", "what the denoiser gets at each step"),
        PipelineStep("denoiser", models=(_UNET, "transformer")),
        PipelineStep("latents", "what the VAE gets"),
        PipelineStep("VAE", models=(_VAE,)),
        PipelineStep("picture", "the picture"),
    )
    set_by: ClassVar = {"set_scheduler": "scheduler", "generator": "scheduler"}
    # The pictures that a call takes after its prompt, and the class of diffusers that loads the original.
    given: ClassVar[tuple[str, ...]] = ()
    loader: ClassVar[str] = "DiffusionPipeline"
    denoiser: ClassVar[str] = _UNET
    # The arguments of `reshape`, and the further settings of a call that diffusers takes too.
    shape: ClassVar[tuple[str, ...]] = ("num_images_per_prompt", "height", "width", "guidance_scale")
    further: ClassVar[tuple[str, ...]] = ()
    # What GenAI takes unless told, for each of diffusers' pipelines that can be run beside it.
    defaults: ClassVar[Mapping[str, Mapping[str, float]]] = {
        "StableDiffusionPipeline": _STABLE,
        "StableDiffusionInpaintPipeline": _STABLE,
        "LatentConsistencyModelPipeline": {"num_inference_steps": 4, "guidance_scale": 8.5},
    }

    def _ask(self, given: FlagInputs) -> list[Call]:
        return [Call("generate", {"prompt": prompt, **given.settings}) for prompt in given.prompts]

    def named(self, call: Call) -> Call:
        devices = _DEVICES if len(call.arguments.get("args", ())) > 1 or "vae_device" in call.arguments else ("device",)
        names = {"generate": ("prompt", *self.given), "reshape": self.shape, "compile": devices}
        return by_position(call, *names.get(call.method, ("config",)))

    def prepared(self, setup: Setup, calls: Sequence[Call]) -> Setup:
        for call in calls:
            if call.method == "reshape":
                setup = setup.changed(reshape=[call.arguments[key] for key in self.shape])
            elif call.method == "compile":
                devices = [call.arguments.get(key) or call.arguments["device"] for key in _DEVICES]
                properties = call.changed(**dict.fromkeys(("device", *_DEVICES))).arguments
                setup = replace(setup, device=_leading(devices))
                setup = setup.changed(**properties | {"devices": devices if len({*devices}) > 1 else None})
        return setup

    def device_of(self, setup: Setup, model: str) -> str:
        """Return the device on which one of the pipeline's models runs."""
        text, denoiser, vae = _devices(setup.device, setup.properties)
        return text if model.startswith(_TEXT) else vae if model.startswith("vae") else denoiser

    def construct(self, folder: Path, device: str, properties: dict[str, Any]) -> Any:
        devices = _devices(device, properties)
        plugins = {key: value for key, value in properties.items() if key not in ("reshape", "devices")}
        if "reshape" not in properties and len({*devices}) == 1:
            return super().construct(folder, device, plugins)
        pipeline = getattr(genai, self.pipeline)(native_path(folder))
        if "reshape" in properties:
            pipeline.reshape(*properties["reshape"])
        pipeline.compile(*(check_device(one, plugins) for one in devices), **plugins)
        return pipeline

    def requests(self, calls: Sequence[Call], outcomes: Sequence[Outcome]) -> list[Call]:
        found, settings = [], dict[str, Any]()
        for call in calls:
            if call.method == "reshape":
                settings |= call.arguments
            elif isinstance(config := call.arguments.get("config"), Native):
                settings = _set_in(config)
            elif call.gives_result:
                whole = call.arguments.get("SD_GENERATION_CONFIG") or call.arguments.get("VIDEO_GENERATION_CONFIG")
                found.append(Call("generate", (_set_in(whole) if whole else settings) | call.arguments))
        return found

    def invoke(self, pipeline: Any, method: str, arguments: dict[str, Any], state: CallState) -> Outcome:
        pictures = [to_tensor(arguments.pop(name)) for name in self.given]
        result = pipeline.generate(arguments.pop("prompt"), *pictures, **arguments)
        return self.captured(Call(method), Describer()(result))

    def captured(self, call: Call, result: Any) -> Outcome:
        return Outcome(np.asarray(result))

    def stage_of(self, model: str, name: str, number: int) -> str | None:
        return "prompt" if model.startswith(_TEXT) else "latents" if model == _VAE else "scheduler"

    def has_original(self, export: Export, workload: Workload) -> bool:
        return _class_of(export) in self.defaults

    def original(self, name: str, export: Export, setup: Setup, request: Call) -> tuple[Expected, Parts]:
        require_hf(f"Running {name} with diffusers", "diffusers")
        with loading(name) as options:
            import diffusers

            checks = {"safety_checker": None, "requires_safety_checker": False} if self.denoiser == _UNET else {}
            original = getattr(diffusers, self.loader).from_pretrained(name, **checks, **options)
        original.set_progress_bar_config(disable=True)
        known = (*self.shape, *self.further, "prompt", "negative_prompt", "num_inference_steps")
        arguments = {**self.defaults[_class_of(export)]} | {k: v for k, v in request.arguments.items() if k in known}
        noise, passes = genai.CppStdGenerator(request.arguments.get("rng_seed", _SEED)), list[Pass]()

        def draw(shape: Sequence[int], *_: Any, **__: Any) -> Any:
            return tensors({"": np.array(noise.randn_tensor(_shape(shape)).data)})[""]

        def note(model: str, output: str, arguments: dict[str, Any], result: Any) -> None:
            inputs = {key: array(x) for key, x in arguments.items() if hasattr(x, "shape")}
            inputs |= {key: np.array(x) for key, x in arguments.items() if type(x) in (int, tuple)}
            inputs |= {"timestep": inputs["timestep"].reshape(-1)[:1]} if "timestep" in inputs else {}
            passes.append(Pass(model, inputs, {output: array(result[0])}))

        with ExitStack() as stack:
            for owner in (original, original.scheduler, original.vae.encoder):
                module = sys.modules[type(owner).__module__]
                stack.enter_context(patch.object(module, "randn_tensor", draw, create=True))
            parts = self._watch(original, stack, note)
            pictures = original(**self._for_diffusers(original, arguments, request), output_type="np")[0]
        outcome = Outcome((np.nan_to_num(pictures) * 255).round().astype(np.uint8))
        scheduler = dict(original.scheduler.config) | {"_class_name": type(original.scheduler).__name__}
        files = {_SCHEDULER: scheduler, self.files[1].name: dict(original.vae.config)}
        # With whole timesteps, the noise may be that of the next training step, which moves the latents by its beta.
        limits = dict.fromkeys(("scheduler", "latents"), float(original.scheduler.config.get("beta_end", 0)))
        return Expected(Flow(self._as_genai_feeds(passes, export), outcome), files, limits=limits), parts

    def _for_diffusers(self, original: Any, arguments: dict[str, Any], request: Call) -> dict[str, Any]:
        return arguments

    def _watch(self, pipeline: Any, stack: ExitStack, note: Callable[..., None]) -> Parts:
        """Have `note` told of each model's passes, until the stack ends."""
        original, denoiser = pipeline.vae.decode, getattr(pipeline, self.denoiser)

        def decode(latents: Any, *args: Any, **kwargs: Any) -> Any:
            note(_VAE, "", {"": latents}, result := original(latents, *args, **kwargs))
            return result

        stack.enter_context(patch.object(pipeline.vae, "decode", decode))
        if self.denoiser == _UNET:  # GenAI rounds its timesteps to whole numbers.
            stack.enter_context(denoiser.register_forward_pre_hook(lambda _, x: (x[0], (x[1] + 0.5).long(), *x[2:])))
        stack.enter_context(calls_of(pipeline.text_encoder, partial(note, _TEXT, "last_hidden_state")))
        stack.enter_context(calls_of(denoiser, partial(note, self.denoiser, "")))
        return {
            _TEXT: OriginalPart(pipeline.text_encoder, partial(_each, pipeline.text_encoder)),
            self.denoiser: OriginalPart(denoiser, partial(_each, denoiser)),
            _VAE: OriginalPart(pipeline.vae, lambda again: (original(*tensors(x.inputs).values()) for x in again)),
        }

    def _as_genai_feeds(self, passes: list[Pass], export: Export) -> list[Pass]:
        """diffusers encodes the prompt and then the negative one. GenAI does both at once, the other way round."""
        texts = [one for one in reversed(passes) if one.model == _TEXT]
        inputs = {"input_ids": np.concatenate([one.inputs["input_ids"] for one in texts])}
        outputs = {name: np.concatenate([one.outputs[name] for one in texts]) for name in texts[0].outputs}
        return [Pass(_TEXT, inputs, outputs), *(one for one in passes if one.model != _TEXT)]

    def _distance(self, ours: np.ndarray, theirs: np.ndarray) -> float:
        """GenAI cuts a level's fraction off, where diffusers rounds it."""
        beyond = (np.abs(ours - theirs) - 1).clip(0)
        return float(np.sqrt(np.mean(beyond**2)) / max(float(theirs.std()), 1))

    def _against(self, ours: np.ndarray, theirs: np.ndarray, distance: float) -> str:
        if ours.min() == ours.max():
            return f"a picture that is all {({0: 'black', 255: 'white'}).get(int(ours.max()), 'grey')}"
        return f"a picture that is off by {np.sqrt(np.mean((ours - theirs.astype(float)) ** 2)):.2g} of 255 levels"

    def pictures(self, request: Call, flow: Flow, files: Mapping[str, Any]) -> dict[str, np.ndarray]:
        values = flow.outcome.values
        return {} if values is None else {"The generated picture": np.concatenate([*values], axis=1)}


def _set_in(config: Native) -> dict[str, Any]:
    return {key: value for key, value in config.fields.items() if value not in (None, -1)}


def _leading(devices: Sequence[str]) -> str:
    """Return the device that stands for all three: one that is not the CPU, and the denoiser's before the others."""
    text, denoiser, vae = (one.strip().upper() for one in devices)
    return next((one for one in (denoiser, vae, text) if not is_cpu(one)), denoiser)


def _devices(device: str, properties: Mapping[str, Any]) -> list[str]:
    devices = properties.get("devices")
    return devices if devices and _leading(devices) == device else [device] * len(_DEVICES)


def _class_of(export: Export) -> str:
    return str(read_json(export.folder / DIFFUSION_INDEX).get("_class_name"))


def _shape(sizes: Sequence[int]) -> Any:
    import openvino as ov

    return ov.Shape([*map(int, sizes)])


def _each(module: Any, passes: Sequence[Pass]) -> Iterator[Any]:
    return (module(**tensors(one.inputs)) for one in passes)
