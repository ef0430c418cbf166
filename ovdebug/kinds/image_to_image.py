"""`Image2ImagePipeline` and `InpaintingPipeline`: the pipeline that draws, started from a picture."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, ClassVar
from unittest.mock import patch

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import Call, Setup
from ovdebug.kinds.image import Image
from ovdebug.kinds.kind import FlagInputs, PipelineStep
from ovdebug.kinds.staged.data import Expected
from ovdebug.kinds.staged.kind import Parts
from ovdebug.models.exports import Export
from ovdebug.models.pipelines import IMAGE_TO_IMAGE, INPAINTING
from ovdebug.runners.media import as_image
from ovdebug.runners.pytorch.parts import OriginalPart, tensors

_ENCODER, _GIVEN = "vae_encoder", "given picture"
# GenAI and Pillow round a scaled picture's levels otherwise.
_SCALED = 0.02
_BICUBIC = "The reference got the picture scaled as GenAI scales it, bicubically. diffusers itself uses Lanczos."


class ImageToImage(Image):
    """A request has an `image` too."""

    pipeline = IMAGE_TO_IMAGE
    takes = ("prompts", "images")
    usage = "Give a prompt with -p, the picture with --image, and to inpaint, its mask with a second --image."
    steps: ClassVar = (
        *Image.steps[:2],
        PipelineStep(_GIVEN, "what the VAE's encoder gets"),
        PipelineStep("VAE encoder", models=(_ENCODER,)),
        *Image.steps[2:],
    )
    given: ClassVar[tuple[str, ...]] = ("image",)
    loader: ClassVar = "AutoPipelineForImage2Image"
    strength: ClassVar[float] = 0.8

    def _ask(self, given: FlagInputs) -> list[Call]:
        if len(given.images) != len(self.given):
            raise OvdebugError(f"This model takes one picture, or a picture and a mask. {self.usage}")
        pictures = {name: as_image(one)[None] for name, one in zip(self.given, given.images, strict=True)}
        return [call.changed(**pictures) for call in super()._ask(given)]

    def stage_of(self, model: str, name: str, number: int) -> str | None:
        return _GIVEN if model == _ENCODER else super().stage_of(model, name, number)

    def original(self, name: str, export: Export, setup: Setup, request: Call) -> tuple[Expected, Parts]:
        expected, parts = super().original(name, export, setup, request)
        fed = next((one.inputs[""].shape[2:] for one in expected.flow.passes if one.model == _ENCODER), None)
        if fed in (None, request.arguments["image"].shape[1:3]):
            return expected, parts
        return replace(expected, limits={**expected.limits, _GIVEN: _SCALED}, notes=[_BICUBIC]), parts

    def _for_diffusers(self, original: Any, arguments: dict[str, Any], request: Call) -> dict[str, Any]:
        from PIL import Image as Pillow

        size, given = self._size(original, request), request.arguments
        pictures = {
            name: Pillow.fromarray(given[name][0].squeeze()).resize(size[::-1], Pillow.Resampling.BICUBIC)
            for name in self.given
        }
        kept = {key: value for key, value in arguments.items() if key not in ("height", "width")}
        return kept | pictures | {"strength": given.get("strength", self.strength)}

    def _size(self, original: Any, request: Call) -> tuple[int, int]:
        height, width = (side - side % original.vae_scale_factor for side in request.arguments["image"].shape[1:3])
        return request.arguments.get("height", height), request.arguments.get("width", width)

    def _watch(self, pipeline: Any, stack: ExitStack, note: Callable[..., None]) -> Parts:
        original = pipeline.vae.encode

        def encode(pixels: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(pixels, *args, **kwargs)
            note(_ENCODER, "", {"": pixels}, [result.latent_dist.parameters])
            return result

        stack.enter_context(patch.object(pipeline.vae, "encode", encode))
        part = OriginalPart(pipeline.vae, lambda again: (original(*tensors(x.inputs).values()) for x in again))
        return super()._watch(pipeline, stack, note) | {_ENCODER: part}


class Inpainting(ImageToImage):
    """A request has a `mask_image` too."""

    pipeline = INPAINTING
    given: ClassVar = ("image", "mask_image")
    loader: ClassVar = "AutoPipelineForInpainting"
    strength: ClassVar = 1.0

    def _for_diffusers(self, original: Any, arguments: dict[str, Any], request: Call) -> dict[str, Any]:
        found = super()._for_diffusers(original, arguments, request)
        found |= dict(zip(("height", "width"), self._size(original, request), strict=True))
        if (channels := original.vae.config.latent_channels) == original.unet.config.in_channels:
            # Such a denoiser is not shown the masked picture. diffusers would encode it, and so use noise up.
            found |= tensors({"masked_image_latents": np.zeros((1, channels, 1, 1), np.float32)})
        return found

    def _size(self, original: Any, request: Call) -> tuple[int, int]:
        side = original.unet.config.sample_size * original.vae_scale_factor
        return request.arguments.get("height", side), request.arguments.get("width", side)
