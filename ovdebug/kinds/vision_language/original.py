"""One request in transformers, noted as the passes that GenAI should make."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import starmap
from typing import Any

import numpy as np

from ovdebug.experiments.data import Call
from ovdebug.kinds.staged.data import PICTURE, Expected, Flow, Outcome, TrialPictures
from ovdebug.kinds.staged.kind import Parts, in_force
from ovdebug.kinds.vision_language.requests import (
    LANGUAGE,
    MERGER,
    PREPROCESSOR,
    PROCESSOR,
    TAG,
    TEXT,
    VISION,
    encoded_images,
    with_tags,
)
from ovdebug.runners.pipelines.ends import Pass
from ovdebug.runners.pytorch.parts import OriginalPart, array, calls_of, tensors
from ovdebug.tokens.chat import Chat
from ovdebug.tokens.clock import moment_of

# Two resizers that are right differ by about as much as each does from taking the nearest pixel.
_RESIZERS = 2
# GenAI does not read these settings, and works as with these values.
_UNREAD = {"do_normalize": True, "do_rescale": True, "do_resize": True, "rescale_factor": 1 / 255}


class OriginalRun:
    def __init__(self, model: Any, processor: Any, request: Call) -> None:
        self._model, self._processor, self._request = model, processor, request
        self._settings = in_force(request)
        self._templated = self._settings.get("apply_chat_template", True)
        prompt, self._images = request.arguments["prompt"], request.arguments["images"]
        self._is_chat = isinstance(prompt, Chat)
        self._chat = with_tags(
            prompt if self._is_chat else Chat([{"role": "user", "content": prompt}]), len(self._images)
        )
        # The pictures in the order in which the prompt has them.
        self._order = [int(n) for message in self._chat.messages for n in TAG.findall(message["content"])]
        self._notes, self._unchecked = list[str](), list[str]()

    def run(self) -> tuple[Expected, Parts]:
        model, processor = self._model, self._processor
        self._inputs = self._encoded()
        passes, parts = self._vision()
        tokens = []
        for embedded, predicted, token in self._generate():
            passes += [embedded, predicted]
            tokens.append(token)
        embeddings = model.get_input_embeddings()
        parts[TEXT] = OriginalPart(embeddings, lambda again: iter(again))
        parts[LANGUAGE] = OriginalPart(model, lambda _: self._generate())
        settings = self._picture_settings()
        files = dict.fromkeys((PREPROCESSOR, PROCESSOR), settings) | {"chat_template": {"text": self._template}}
        files["generation_config.json"] = model.generation_config.to_dict()
        text = processor.tokenizer.decode(tokens, skip_special_tokens=True)
        unread = [key for key, assumed in _UNREAD.items() if settings.get(key) not in (assumed, None)]
        expected = Expected(
            Flow(passes, Outcome(text=text, tokens=tokens)),
            files,
            limits={PICTURE: self._resizing(self._images)},
            lacking=[f"{PREPROCESSOR} has {key}={settings[key]}" for key in unread],
            notes=self._notes,
            unchecked=self._unchecked,
            borrowed=["prompt"] if self._unchecked else [],
            pictures=self._trial_pictures(),
        )
        return expected, parts

    def _picture_settings(self) -> dict[str, Any]:
        """Return the image processor's settings as an export's JSON has them."""
        settings = self._processor.image_processor.to_dict()
        if "longest_edge" in (size := settings.get("size") or {}):
            settings |= {"min_pixels": size.get("shortest_edge"), "max_pixels": size["longest_edge"]}
        return {key: list(value) if isinstance(value, tuple) else value for key, value in settings.items()}

    def _trial_pictures(self) -> TrialPictures:
        ramps = [_ramps(*image.shape[:2]) for image in self._images[:1]]
        return TrialPictures(
            resized=self._resized(),
            smooth=ramps,
            smooth_pixels=[array(self._pixels(one)) for one in ramps],
            smooth_limit=self._resizing(ramps),
        )

    @property
    def _template(self) -> str | None:
        own = self._processor.chat_template or self._processor.tokenizer.chat_template
        return self._request.arguments.get("chat_template") or own

    def _encoded(self) -> dict[str, Any]:
        """Where the template has no place for a picture, or GenAI only spaces it otherwise, its ids are taken."""
        processor, images = self._processor, [self._images[number] for number in self._order]
        messages = [message | {"content": _parts(message["content"])} for message in self._chat.messages]
        marker = getattr(processor, "boi_token", None) or getattr(processor, "image_token", "<image>")
        text = ""
        if not (self._templated or self._is_chat):
            ends = [getattr(self._model.config, f"vision_{x}_token_id", None) for x in ("start", "end")]
            before, after = ("" if token is None else processor.tokenizer.decode([token]) for token in ends)
            text = TAG.sub(lambda _: before + marker + after, self._chat.messages[0]["content"])
        elif self._template:
            options = {"add_generation_prompt": True, "tokenize": False, "chat_template": self._template}
            if clock := self._request.arguments.get("clock"):
                options["strftime_now"] = moment_of(clock).strftime
            try:
                text = processor.apply_chat_template(messages, **options)
            except Exception:  # A template that takes only strings raises what it likes, or prints the list.
                text = ""
            if not images and (not text or "'type': 'text'" in text):
                text = processor.tokenizer.apply_chat_template(self._chat.messages, **options)
        is_known = bool(text) and text.count(marker) == len(images)
        text = text if is_known else marker * len(images) or " "
        special = not (is_known and text.startswith(processor.tokenizer.bos_token or "\0"))
        pictures = {"images": images, "input_data_format": "channels_last"} if images else {}
        inputs = dict(processor(text=text, return_tensors="pt", add_special_tokens=special, **pictures))
        own, fed = inputs["input_ids"][0].tolist(), self._request.arguments.get("fed")
        if fed is None or own == fed:
            return inputs
        ours, theirs = ("".join(processor.tokenizer.decode(ids).split()) for ids in (fed, own))
        if not is_known:
            self._unchecked.append("The original model's template has no place for pictures, so it got GenAI's ids.")
        elif ours == theirs and _apart_from(marker, processor, fed) == _apart_from(marker, processor, own):
            self._notes.append(
                "GenAI puts other white space around a picture than the template. The original model got the same."
            )
        else:
            return inputs
        ids = tensors({"ids": np.array([fed])})["ids"]
        kinds = {
            key: (ids == self._model.config.image_token_id).long() for key in inputs if key.endswith("token_type_ids")
        }
        return inputs | kinds | {"input_ids": ids, "attention_mask": ids.new_ones(ids.shape)}

    def _vision(self) -> tuple[list[Pass], Parts]:
        model, passes = self._model, list[Pass]()
        pixels = [array(self._pixels(image)) for image in encoded_images(self._request)]
        if visual := getattr(model.model, "visual", None):
            embed = OriginalPart(
                visual.patch_embed, lambda again: (embed.root(*tensors(x.inputs).values()) for x in again)
            )
            passes += [Pass(VISION, {"": one}) for one in pixels]
            passes = [replace(x, outputs={"": array(y)}) for x, y in zip(passes, embed.replay(passes), strict=True)]
            if not self._order:
                return passes, {VISION: embed}
            given = [(self._inputs["pixel_values"], self._inputs["image_grid_thw"])]
            merge = OriginalPart(visual, lambda _: starmap(visual, given))
            merged = list[Any]()
            with calls_of(visual.merger, lambda _, result: merged.append(result)):
                next(merge.replay([]))
            is_windowed = hasattr(visual, "fullatt_block_indexes")
            if is_windowed:  # Its merger's rows are in the order of the windows.
                merged = [getattr(result := next(merge.replay([])), "pooler_output", result)]
            return [*passes, Pass(MERGER, {}, {"": array(merged[0])})], {VISION: embed, MERGER: merge}
        if model.config.model_type not in ("llava", "gemma3"):
            return [Pass(VISION, {"": one.reshape(-1, *one.shape[-3:])}) for one in pixels], {}

        def encode(again: Sequence[Pass]) -> Iterator[Any]:
            for one in again:
                result = model.get_image_features(*tensors(one.inputs).values())
                yield getattr(result, "pooler_output", result)[0][None]

        passes = [Pass(VISION, {"": one}) for one in pixels]
        passes = [replace(x, outputs={"": array(y)}) for x, y in zip(passes, encode(passes), strict=True)]
        return passes, {VISION: OriginalPart(model, encode)}

    def _pixels(self, image: np.ndarray, **options: Any) -> Any:
        given = {"return_tensors": "pt", "input_data_format": "channels_last"}
        return self._processor.image_processor([image], **given, **options)["pixel_values"]

    def _resized(self) -> list[np.ndarray]:
        from PIL import Image

        processor, found = self._processor.image_processor, []
        for image in self._images if "image_grid_thw" in self._inputs else ():
            _, rows, columns = processor([image], input_data_format="channels_last")["image_grid_thw"][0]
            size = int(columns) * processor.patch_size, int(rows) * processor.patch_size
            found.append(np.array(Image.fromarray(image).resize(size, int(processor.resample))))
        return found

    def _resizing(self, images: Sequence[np.ndarray]) -> float:
        """Return how far another resizer may take the pixels of these pictures, and rounding them to 8 bits."""
        limits = [0.0]
        for image in images:
            own, nearest = self._pixels(image), self._pixels(image, resample=0)
            white, black = (self._pixels(np.full_like(image, level)) for level in (255, 0))
            rounding = (white - black).abs().max() / 255 * own.numel() ** 0.5
            limits.append(float((_RESIZERS * (own - nearest).norm() + rounding) / own.norm().clip(1e-30)))
        return max(limits)

    def _generate(self) -> Iterator[tuple[Pass, Pass, int]]:
        """Yield each step's passes through the embeddings and the language model, and its token."""
        model, inputs, length = self._model, self._inputs, 0
        decoder, seen = getattr(model.model, "language_model", model.model), dict[str, Any]()
        own = model.generation_config.eos_token_id or self._processor.tokenizer.eos_token_id
        stops = {
            *np.atleast_1d(own).tolist(),
            *self._settings.get("stop_token_ids", ()),
            self._settings.get("eos_token_id"),
        }
        for _ in range(self._request.arguments["max_new_tokens"]):
            with ExitStack() as stack:
                for module in filter(None, (decoder, getattr(decoder, "rotary_emb", None))):
                    stack.enter_context(calls_of(module, lambda arguments, _: _note(seen, arguments)))
                seen.clear()
                result = model(**inputs, use_cache=True)
            ids = inputs["input_ids"]
            length += ids.shape[1]
            fed = {name: array(values) for name, values in seen.items()} | {
                "attention_mask": np.ones((1, length), np.int64)
            }
            embedded = Pass(TEXT, {"": array(ids)}, {"": array(model.get_input_embeddings().forward(ids))})
            token = int(result.logits[0, -1].argmax())
            yield embedded, Pass(LANGUAGE, fed, {"logits": array(result.logits[:, -1:])}), token
            if token in stops and not self._settings.get("ignore_eos"):
                return
            inputs = {"input_ids": ids.new_tensor([[token]]), "past_key_values": result.past_key_values}


def _ramps(height: int, width: int) -> np.ndarray:
    """Return a picture whose three channels grow down, across, and against both."""
    down, across = np.meshgrid(np.linspace(0, 255, height), np.linspace(0, 255, width), indexing="ij")
    return np.dstack([down, across, 255 - (down + across) / 2]).astype(np.uint8)


def _note(seen: dict[str, Any], arguments: Mapping[str, Any]) -> None:
    """The rotary table is called first, and has the positions as they are used."""
    for name in ("inputs_embeds", "position_ids"):
        if arguments.get(name) is not None:
            seen.setdefault(name, arguments[name])


def _parts(content: str) -> list[dict[str, str]]:
    pieces = TAG.split(content)
    every = [{"type": "image"} if place % 2 else {"type": "text", "text": text} for place, text in enumerate(pieces)]
    return [part for part in every if part.get("text") != ""]


def _apart_from(marker: str, processor: Any, ids: list[int]) -> str:
    """Return a prompt without the white space on either side of its pictures."""
    return re.sub(rf"\s*({re.escape(marker)})\s*", r"\1", processor.tokenizer.decode(ids))
