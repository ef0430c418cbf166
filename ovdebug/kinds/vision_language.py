"""`VLMPipeline`, against transformers' processor and model."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import starmap
from typing import Any, ClassVar

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import Call, Native, Setup
from ovdebug.kinds.staged.data import Expected, Flow, Given, Outcome, Pictures, State, Suspect
from ovdebug.kinds.staged.kind import Kind, Parts, SettingsFile, Stage, by_position, gives_result, in_force
from ovdebug.models.exports import Export
from ovdebug.models.pipelines import VISION_LANGUAGE
from ovdebug.releases import genai
from ovdebug.runners.media import as_image
from ovdebug.runners.pipelines.conversation import brought_to
from ovdebug.runners.pipelines.ends import Pass, of_model
from ovdebug.runners.pipelines.replies import TokenCollector
from ovdebug.runners.prompts import STEPS
from ovdebug.runners.pytorch.language import loading
from ovdebug.runners.pytorch.parts import SourcePart, array, calls_of, tensors
from ovdebug.tensors.convert import to_tensor
from ovdebug.tokens.chat import Chat, prompt_text

_TEXT, _LANGUAGE = "text_embeddings_model", "language_model"
_VISION, _MERGER = "vision_embeddings_model", "vision_embeddings_merger_model"
_PICTURE_KEYS = (
    *("image_mean", "image_std", "size", "crop_size", "min_pixels", "max_pixels", "patch_size", "merge_size"),
    "image_grid_pinpoints",
)
_PROCESSOR, _PREPROCESSOR = "processor_config.json", "preprocessor_config.json"
# GenAI's mark for the image of this number, and the models' own marks for the next image.
_TAG = re.compile(r"<ov_genai_image_(\d+)>")
_OWN_TAG = re.compile(r"<image>|<\|vision_start\|><\|image_pad\|><\|vision_end\|>|<start_of_image>")
# Two resizers that are right differ by about as much as each does from taking the nearest pixel.
_RESIZERS = 2
# GenAI does not read these settings, and works as with these values.
_UNREAD = {"do_normalize": True, "do_rescale": True, "do_resize": True, "rescale_factor": 1 / 255}


class VisionLanguage(Kind):
    """A request has a `prompt`, and all `images` that it has. In a conversation, each has its tag in a message."""

    pipeline, config, decoder = VISION_LANGUAGE, "GenerationConfig", _LANGUAGE
    takes, usage = ("prompts", "images"), "Give a prompt with -p, and pictures with --image."
    files = (
        SettingsFile(_PREPROCESSOR, _PICTURE_KEYS),
        SettingsFile(_PROCESSOR, _PICTURE_KEYS, "image_processor"),
        SettingsFile("generation_config.json", ("eos_token_id",)),
    )
    stages: ClassVar = (
        Stage("picture", "the pixels that the vision encoder gets"),
        Stage("vision encoder", models=(_VISION, _MERGER)),
        Stage("prompt", "the ids of the template, the text and the image tokens"),
        Stage("merging", "the prompt's embeddings, with the pictures' in them"),
        Stage("positions", "the positions"),
        Stage("language model", models=(_TEXT, _LANGUAGE)),
        Stage("reply", "the reply"),
    )

    def _ask(self, given: Given) -> list[Call]:
        images = [as_image(one) for one in given.images]
        prompts = [_with_tags(one, len(images)) if isinstance(one, Chat) else one for one in given.prompts]
        settings = {
            "apply_chat_template": given.chat_template,
            **given.settings,
            "max_new_tokens": given.steps or STEPS,
        }
        return [Call("generate", {"prompt": prompt, "images": images, "whole": True, **settings}) for prompt in prompts]

    def named(self, call: Call) -> Call:
        if call.method != "generate":
            names = {"start_chat": "system_message", "set_chat_template": "chat_template"}
            call = call.changed(template=None, chat_template=call.arguments.get("template"))
            return by_position(call, names.get(call.method, "config"))
        prompt, *others = call.arguments.get("args") or [None]
        arguments = {key: value for key, value in call.arguments.items() if key not in ("args", "streamer")}
        arguments["prompt"] = prompt or arguments.pop("history", None) or arguments.get("prompt")
        if configs := [one for one in others if isinstance(one, Native) and one.type == "GenerationConfig"]:
            arguments["generation_config"] = configs[0]
        listed = [one for one in others if isinstance(one, list | np.ndarray)]
        if arguments.pop("videos", None) or any(len(one) for one in listed[1:]):
            raise ValueError("it has videos")
        if not isinstance(arguments["prompt"], str | Chat):
            raise ValueError("it has no prompt")
        given = next(iter(listed), arguments.pop("image", arguments.get("images", [])))
        batches = [np.asarray(one) for one in (given if isinstance(given, list) else [given])]
        return Call(
            "generate", arguments | {"images": [x for one in batches for x in one.reshape(-1, *one.shape[-3:])]}
        )

    def requests(self, calls: Sequence[Call], outcomes: Sequence[Outcome]) -> list[Call]:
        found, lone = list[Call](), iter(zip(super().requests(calls, outcomes), outcomes, strict=True))
        # Between start_chat and finish_chat: the messages so far. For a ChatHistory: each message as it was tagged.
        turns: list[dict[str, Any]] | None = None
        history: list[tuple[dict[str, Any], dict[str, Any]]] = []
        images, template = list[np.ndarray](), None
        for call in calls:
            if call.method in ("start_chat", "finish_chat"):
                system, images = call.arguments.get("system_message"), []
                turns = [{"role": "system", "content": system}] * bool(system) if call.method == "start_chat" else None
            template = call.arguments.get("chat_template", template)
            if not gives_result(call):
                continue
            request, outcome = next(lone)
            prompt, new = request.arguments["prompt"], request.arguments["images"]
            if isinstance(prompt, Chat) and not request.arguments.get("whole"):
                kept = [tagged for (was, tagged), now in zip(history, prompt.messages, strict=False) if was == now]
                images = [*images[: sum(len(_TAG.findall(one["content"])) for one in kept)], *new]
                whole = _with_tags(replace(prompt, messages=[*kept, *prompt.messages[len(kept) :]]), len(images))
                history = list(zip(prompt.messages, whole.messages, strict=True))
                request = request.changed(prompt=whole, images=images)
            elif isinstance(prompt, str) and turns is not None:
                images = [*images, *new]
                whole = _with_tags(Chat([*turns, {"role": "user", "content": prompt}]), len(images))
                turns = [*whole.messages, {"role": "assistant", "content": outcome.text or ""}]
                request = request.changed(prompt=whole, images=images)
            found.append(request.changed(whole=True, chat_template=template))
        return found

    def plainly(self, request: Call, steps: int) -> Call:
        limit = min(in_force(request).get("max_new_tokens", steps), steps)
        return super().plainly(request, steps).changed(max_new_tokens=limit, stop_strings=set(), ignore_eos=False)

    def for_the_source(self, request: Call, own: Callable[[], Flow]) -> Call:
        fed = of_model(own().passes, _TEXT)
        return request.changed(fed=next(iter(fed[0].inputs.values()))[0].tolist() if fed else None)

    def invoke(self, pipeline: Any, method: str, arguments: dict[str, Any], state: State) -> Outcome:
        prompt, images, collector = arguments.pop("prompt"), arguments.pop("images"), TokenCollector()
        images = [to_tensor(image.data[None]) for image in images]
        if template := arguments.pop("chat_template", None):
            pipeline.set_chat_template(template)
        if arguments.pop("whole", False) and not isinstance(prompt, str):
            state.history = None
            with state.leading_up(_VISION):
                images = _lead_up_to(pipeline, prompt, images, state)
        if not isinstance(prompt, str):
            prompt = _continued(state, prompt, prompt.get_messages())
        result = pipeline.generate(prompt, **({"images": images} if images else {}), streamer=collector, **arguments)
        return Outcome(text=result.texts[0], tokens=collector.tokens)

    def captured(self, call: Call, result: Any) -> Outcome:
        return Outcome(text=result if isinstance(result, str) else result.fields["texts"][0])

    def stage_of(self, model: str, name: str, number: int) -> str | None:
        if model == _LANGUAGE:
            return {"position_ids": "positions", "attention_mask": "positions", "": "reply"}.get(name, "merging")
        return {_VISION: "picture", _TEXT: "reply" if number else "prompt"}.get(model, "merging")

    def suspects(self, export: Export, setup: Setup, request: Call, files: Mapping[str, Any]) -> list[Suspect]:
        found = super().suspects(export, setup, request, files)
        ours = request.arguments.get("chat_template") or export.tokenizer.chat_template
        if (theirs := files.get("chat_template", {}).get("text")) and theirs != ours:
            found.append(Suspect("chat_template", ours, theirs, "chat template", "argument"))
        return found

    def files_of(self, folder: Any) -> dict[str, dict[str, Any]]:
        return super().files_of(folder) | {"chat_template": {"text": genai.Tokenizer(folder).chat_template}}

    def source(self, name: str, export: Export, setup: Setup, request: Call) -> tuple[Expected, Parts]:
        with loading(name) as options:
            import transformers

            kind = transformers.AutoModelForImageTextToText
            model = kind.from_pretrained(name, attn_implementation="eager", **options).eval()
            processor = transformers.AutoProcessor.from_pretrained(name)
        return _Source(model, processor, request).run()

    def prompt(self, request: Call) -> str:
        return _TAG.sub("", prompt_text(request.arguments["prompt"]))

    def pictures(self, passes: Sequence[Pass], outcome: Outcome, files: Mapping[str, Any]) -> dict[str, np.ndarray]:
        settings = files.get(_PROCESSOR) or files.get(_PREPROCESSOR) or {}
        mean, deviation = (np.array(settings.get(key) or 0.5).reshape(-1) for key in ("image_mean", "image_std"))
        found = (_unpacked(next(iter(one.inputs.values())), settings) for one in of_model(passes, _VISION))
        levels = {n: np.nan_to_num(x * deviation + mean).clip(0, 1) for n, x in enumerate(found) if x is not None}
        return {f"Picture {n}, as the model saw it": (x * 255).astype(np.uint8) for n, x in levels.items()}


def _with_tags(chat: Chat, count: int) -> Chat:
    """Return messages of text alone, with a tag for each of `count` images. Those without go before the last turn."""
    messages, seen = [], 0

    def tag(_: object = None) -> str:
        nonlocal seen
        seen += 1
        return f"<ov_genai_image_{seen - 1}>"

    for message in chat.messages:
        content = message.get("content") or ""
        if isinstance(content, list):
            content = "".join(tag() if one.get("type") == "image" else str(one.get("text", "")) for one in content)
        elif message["role"] == "user":
            seen = max([seen, *(int(number) + 1 for number in _TAG.findall(content))])
            content = _OWN_TAG.sub(tag, content)
        messages.append(message | {"content": content})
    if seen > count:
        raise OvdebugError(f"The messages have places for {seen} images, but there are {count}. Give one for each.")
    if last := next((one for one in reversed(messages) if one["role"] == "user"), None):
        last["content"] = "".join(tag() for _ in range(count - seen)) + last["content"]
    return replace(chat, messages=messages)


def _continued(state: State, given: Any, messages: list[dict[str, Any]]) -> Any:
    """GenAI keeps a conversation's pictures with its ChatHistory, so one of them serves all calls."""
    state.history = given if state.history is None else state.history
    return brought_to(state.history, messages)


def _lead_up_to(pipeline: Any, chat: Any, images: list[Any], state: State) -> list[Any]:
    """Give GenAI the pictures of earlier turns, which it takes only with their own turn. Return the last turn's."""
    messages, given = chat.get_messages(), 0
    for end, message in enumerate(messages[:-1], start=1):
        count = max([given, *(int(number) + 1 for number in _TAG.findall(message["content"]))])
        if message["role"] == "user" and count > given:
            pipeline.generate(_continued(state, chat, messages[:end]), images=images[given:count], max_new_tokens=1)
            given = count
    if given:
        # Once a message has been taken back, GenAI reads the whole conversation again.
        pipeline.generate(_continued(state, chat, [*messages[:-1], {"role": "user", "content": "?"}]), max_new_tokens=1)
    _continued(state, chat, messages)
    return images[given:]


def _unpacked(pixels: np.ndarray, settings: Mapping[str, Any]) -> np.ndarray | None:
    """Return a vision encoder's input as [height, width, 3]. Of Qwen's patches, the rows that join best are taken."""
    if pixels.ndim >= 4 and pixels.shape[-3] == 3:
        return np.concatenate([*pixels.reshape(-1, *pixels.shape[-3:])], axis=2).transpose(1, 2, 0)
    size, merge = settings.get("patch_size") or 14, settings.get("merge_size") or 2
    if pixels.ndim != 2 or pixels.shape[1] % (3 * size * size) or len(pixels) % merge**2:
        return None
    patches = pixels.reshape(len(pixels), 3, -1, size, size)[:, :, 0]
    tiles = patches.reshape(-1, merge, merge, 3, size, size).transpose(0, 1, 4, 2, 5, 3)
    tiles = tiles.reshape(len(tiles), merge * size, merge * size, 3)
    widths = [width for width in range(1, len(tiles)) if len(tiles) % width == 0] or [1]
    width = min(widths, key=lambda n: np.abs(tiles[n:, 0] - tiles[:-n, -1]).mean() if n < len(tiles) else 0)
    return np.concatenate([np.concatenate(row, axis=1) for row in tiles.reshape(-1, width, *tiles.shape[1:])])


class _Source:
    """One request in transformers."""

    def __init__(self, model: Any, processor: Any, request: Call) -> None:
        self._model, self._processor, self._arguments = model, processor, request.arguments
        self._settings = in_force(request)
        self._templated = self._settings.get("apply_chat_template", True)
        prompt, self._images = request.arguments["prompt"], request.arguments["images"]
        self._is_chat = isinstance(prompt, Chat)
        self._chat = _with_tags(
            prompt if self._is_chat else Chat([{"role": "user", "content": prompt}]), len(self._images)
        )
        # The pictures in the order in which the prompt has them.
        self._order = [int(n) for message in self._chat.messages for n in _TAG.findall(message["content"])]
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
        parts[_TEXT] = SourcePart(embeddings, lambda again: iter(again))
        parts[_LANGUAGE] = SourcePart(model, lambda _: self._generate())
        pictures = processor.image_processor.to_dict()
        if edges := pictures.get("size") if "longest_edge" in (pictures.get("size") or {}) else None:
            pictures |= {"min_pixels": edges.get("shortest_edge"), "max_pixels": edges["longest_edge"]}
        pictures = {key: list(value) if isinstance(value, tuple) else value for key, value in pictures.items()}
        files = dict.fromkeys((_PREPROCESSOR, _PROCESSOR), pictures) | {"chat_template": {"text": self._template}}
        files["generation_config.json"] = model.generation_config.to_dict()
        flow = Flow(passes, Outcome(text=processor.tokenizer.decode(tokens, skip_special_tokens=True), tokens=tokens))
        limits, ramps = {"picture": self._resizing(self._images)}, [_ramps(*x.shape[:2]) for x in self._images[:1]]
        smooth = Pictures(ramps, [array(self._pixels(one)) for one in ramps], self._resizing(ramps))
        lacking = [
            f"{_PREPROCESSOR} has {k}={pictures[k]}" for k, v in _UNREAD.items() if pictures.get(k, v) not in (v, None)
        ]
        remarks, borrowed = (self._notes, self._unchecked), ["prompt"] * bool(self._unchecked)
        return Expected(flow, files, limits, lacking, *remarks, self._resized(), smooth, borrowed), parts

    @property
    def _template(self) -> str | None:
        return self._processor.chat_template or self._processor.tokenizer.chat_template

    def _encoded(self) -> dict[str, Any]:
        """Where the template has no place for a picture, or GenAI only spaces it otherwise, its ids are taken."""
        processor, images = self._processor, [self._images[number] for number in self._order]
        messages = [message | {"content": _parts(message["content"])} for message in self._chat.messages]
        marker = getattr(processor, "boi_token", None) or getattr(processor, "image_token", "<image>")
        text = ""
        if not (self._templated or self._is_chat):
            ends = [getattr(self._model.config, f"vision_{x}_token_id", None) for x in ("start", "end")]
            before, after = ("" if token is None else processor.tokenizer.decode([token]) for token in ends)
            text = _TAG.sub(lambda _: before + marker + after, self._chat.messages[0]["content"])
        elif self._template:
            options = {"add_generation_prompt": True, "tokenize": False, "chat_template": self._template}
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
        own, fed = inputs["input_ids"][0].tolist(), self._arguments.get("fed")
        if fed is None or own == fed:
            return inputs
        ours, theirs = ("".join(processor.tokenizer.decode(ids).split()) for ids in (fed, own))
        if not is_known:
            self._unchecked.append("The source has no template with a place for pictures, so it was fed GenAI's ids.")
        elif ours == theirs and _apart_from(marker, processor, fed) == _apart_from(marker, processor, own):
            self._notes.append(
                "GenAI puts other white space around a picture than the template. The source got the same."
            )
        else:
            return inputs
        ids = tensors({"ids": np.array([fed])})["ids"]
        kinds = {
            key: (ids == self._model.config.image_token_id).long() for key in inputs if key.endswith("token_type_ids")
        }
        return inputs | kinds | {"input_ids": ids, "attention_mask": ids.new_ones(ids.shape)}

    def _vision(self) -> tuple[list[Pass], Parts]:
        """GenAI encodes one picture at a time, and in a conversation each only once."""
        model, passes = self._model, list[Pass]()
        images = self._images
        if self._is_chat:
            images = [x for n, x in enumerate(images) if not any(np.array_equal(x, y) for y in images[:n])]
        pixels = [array(self._pixels(image)) for image in images]
        if visual := getattr(model.model, "visual", None):
            embed = SourcePart(
                visual.patch_embed, lambda again: (embed.root(*tensors(x.inputs).values()) for x in again)
            )
            passes += [Pass(_VISION, {"": one}) for one in pixels]
            passes = [replace(x, outputs={"": array(y)}) for x, y in zip(passes, embed.replay(passes), strict=True)]
            if not self._order:
                return passes, {_VISION: embed}
            given = [(self._inputs["pixel_values"], self._inputs["image_grid_thw"])]
            merge = SourcePart(visual, lambda _: starmap(visual, given))
            merged = list[Any]()
            with calls_of(visual.merger, lambda _, result: merged.append(result)):
                next(merge.replay([]))
            is_windowed = hasattr(visual, "fullatt_block_indexes")
            if is_windowed:  # Its merger's rows are in the order of the windows.
                merged = [getattr(result := next(merge.replay([])), "pooler_output", result)]
            return [*passes, Pass(_MERGER, {}, {"": array(merged[0])})], {_VISION: embed, _MERGER: merge}
        if model.config.model_type not in ("llava", "gemma3"):
            return [Pass(_VISION, {"": one.reshape(-1, *one.shape[-3:])}) for one in pixels], {}

        def encode(again: Sequence[Pass]) -> Iterator[Any]:
            for one in again:
                result = model.get_image_features(*tensors(one.inputs).values())
                yield getattr(result, "pooler_output", result)[0][None]

        passes = [Pass(_VISION, {"": one}) for one in pixels]
        passes = [replace(x, outputs={"": array(y)}) for x, y in zip(passes, encode(passes), strict=True)]
        return passes, {_VISION: SourcePart(model, encode)}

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
        decoder, seen = model.model.language_model, dict[str, Any]()
        own = model.generation_config.eos_token_id or self._processor.tokenizer.eos_token_id
        stops = {
            *np.atleast_1d(own).tolist(),
            *self._settings.get("stop_token_ids", ()),
            self._settings.get("eos_token_id"),
        }
        for _ in range(self._arguments["max_new_tokens"]):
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
            embedded = Pass(_TEXT, {"": array(ids)}, {"": array(model.get_input_embeddings().forward(ids))})
            token = int(result.logits[0, -1].argmax())
            yield embedded, Pass(_LANGUAGE, fed, {"logits": array(result.logits[:, -1:])}), token
            if token in stops:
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
    pieces = _TAG.split(content)
    every = [{"type": "image"} if place % 2 else {"type": "text", "text": text} for place, text in enumerate(pieces)]
    return [part for part in every if part.get("text") != ""]


def _apart_from(marker: str, processor: Any, ids: list[int]) -> str:
    """Return a prompt without the white space on either side of its pictures."""
    return re.sub(rf"\s*({re.escape(marker)})\s*", r"\1", processor.tokenizer.decode(ids))
