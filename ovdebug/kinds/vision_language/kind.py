"""The stages and calls of `VLMPipeline`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, ClassVar

import numpy as np

from ovdebug.checks.coverage import Coverage, NoOracle
from ovdebug.experiments.data import Call, Native, Setup, Workload
from ovdebug.experiments.describing import Describer, defaults
from ovdebug.kinds.kind import FlagInputs, PipelineStep
from ovdebug.kinds.staged.data import PICTURE, CallState, Expected, Flow, Outcome, Suspect
from ovdebug.kinds.staged.kind import Parts, SettingsFile, StagedKind, by_position, has_one_sequence, in_force
from ovdebug.kinds.symptoms import Broken
from ovdebug.kinds.text import promises
from ovdebug.kinds.text.requests import Answer, Request
from ovdebug.kinds.vision_language.original import OriginalRun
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
from ovdebug.models.exports import Export
from ovdebug.models.pipelines import VISION_LANGUAGE
from ovdebug.releases import genai
from ovdebug.runners.media import as_image
from ovdebug.runners.pipelines.conversation import brought_to
from ovdebug.runners.pipelines.ends import of_model
from ovdebug.runners.pipelines.replies import TokenCollector
from ovdebug.runners.pytorch.language import loading, trust
from ovdebug.tensors.convert import to_tensor
from ovdebug.tokens.chat import Chat, prompt_text
from ovdebug.tokens.clock import stopped_clock

_PICTURE_KEYS = (
    *("image_mean", "image_std", "size", "crop_size", "min_pixels", "max_pixels", "patch_size", "merge_size"),
    "image_grid_pinpoints",
)


class VisionLanguage(StagedKind):
    """A request has a `prompt`, and all `images` that it has. In a conversation, each has its tag in a message."""

    pipeline = VISION_LANGUAGE
    config = "GenerationConfig"
    decoder = LANGUAGE
    takes = ("prompts", "images")
    usage = "Give a prompt with -p, and pictures with --image."
    files = (
        SettingsFile(PREPROCESSOR, _PICTURE_KEYS),
        SettingsFile(PROCESSOR, _PICTURE_KEYS, "image_processor"),
        SettingsFile("generation_config.json", ("eos_token_id",)),
    )
    steps: ClassVar[tuple[PipelineStep, ...]] = (
        PipelineStep(PICTURE, "the pixels that the vision encoder gets"),
        PipelineStep("vision encoder", models=(VISION, MERGER)),
        PipelineStep("prompt", "the ids of the template, the text and the image tokens"),
        PipelineStep("merging", "the prompt's embeddings, with the pictures' in them"),
        PipelineStep("positions", "the positions"),
        PipelineStep("language model", models=(TEXT, LANGUAGE)),
        PipelineStep("reply", "the reply"),
    )

    def _ask(self, given: FlagInputs) -> list[Call]:
        images = [as_image(one) for one in given.images]
        prompts = [with_tags(one, len(images)) if isinstance(one, Chat) else one for one in given.prompts]
        settings = {
            "apply_chat_template": given.chat_template,
            **given.settings,
            "max_new_tokens": given.steps or given.default_steps,
        }
        return [Call("generate", {"prompt": prompt, "images": images, "whole": True, **settings}) for prompt in prompts]

    def named(self, call: Call) -> Call:
        if call.method != "generate":
            names = {"start_chat": "system_message", "set_chat_template": "chat_template"}
            call = call.changed(template=None, chat_template=call.arguments.get("template"))
            return by_position(call, names.get(call.method, "config"))
        if call.arguments.get("audios"):
            raise ValueError("it has a sound")
        call = call.changed(audios=None)
        prompt, *others = call.arguments.get("args") or [None]
        arguments = {key: value for key, value in call.arguments.items() if key not in ("args", "streamer")}
        arguments["prompt"] = prompt or arguments.pop("history", None) or arguments.get("prompt")
        if configs := [one for one in others if isinstance(one, Native) and one.type == "GenerationConfig"]:
            arguments["generation_config"] = configs[0]
        listed = [one for one in others if isinstance(one, list | np.ndarray)]
        videos = listed[1] if listed[1:] else arguments.get("videos", [])
        arguments |= {"videos": videos if isinstance(videos, list) else [videos]}
        if not arguments["videos"]:
            del arguments["videos"]
        elif isinstance(arguments["prompt"], Chat) or "videos_metadata" in arguments:
            raise ValueError("it has a video in a conversation, or with metadata")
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
            if call.method == "start_chat":
                system = call.arguments.get("system_message")
                turns = [{"role": "system", "content": system}] if system else []
                images = []
            elif call.method == "finish_chat":
                turns, images = None, []
            template = call.arguments.get("chat_template", template)
            if not call.gives_result:
                continue
            request, outcome = next(lone)
            prompt, new = request.arguments["prompt"], request.arguments["images"]
            if isinstance(prompt, Chat) and not request.arguments.get("whole"):
                kept = [tagged for (was, tagged), now in zip(history, prompt.messages, strict=False) if was == now]
                images = [*images[: sum(len(TAG.findall(one["content"])) for one in kept)], *new]
                whole = with_tags(replace(prompt, messages=[*kept, *prompt.messages[len(kept) :]]), len(images))
                history = list(zip(prompt.messages, whole.messages, strict=True))
                request = request.changed(prompt=whole, images=images)
            elif isinstance(prompt, str) and turns is not None:
                images = [*images, *new]
                whole = with_tags(Chat([*turns, {"role": "user", "content": prompt}]), len(images))
                turns = [*whole.messages, {"role": "assistant", "content": outcome.text or ""}]
                request = request.changed(prompt=whole, images=images)
            found.append(request.changed(whole=True, chat_template=template))
        return found

    def has_original(self, export: Export, workload: Workload) -> bool:
        return not any("videos" in call.arguments for call in workload.calls)

    def plainly(self, request: Call, steps: int) -> Call:
        limit = min(in_force(request).get("max_new_tokens", steps), steps)
        return super().plainly(request, steps).changed(max_new_tokens=limit, stop_strings=set())

    def for_the_original(self, request: Call, own: Callable[[], Flow]) -> Call:
        return request.changed(fed=self.prompt_ids(own()) or None)

    def prompt_ids(self, flow: Flow) -> list[int]:
        fed = of_model(flow.passes, TEXT)
        return next(iter(fed[0].inputs.values()))[0].tolist() if fed else []

    def broken(
        self, request: Call, outcome: Outcome, export: Export, unstopped: Callable[[int], str]
    ) -> Iterator[Broken]:
        asked, answer = _as_text(request, outcome, export)
        yield from promises.broken(asked, answer, [], export.tokenizer.decode)
        if asked.settings["stop_strings"] and answer.tokens is not None and asked.is_cut_short(answer.tokens):
            free = unstopped(promises.room_past_a_stop(asked, answer.tokens))
            if promises.is_cut_in_a_stop_string(asked, answer.text, free):
                yield from filter(None, [promises.at_stop_string(asked, answer.text, free)])

    def unjudged(self, request: Call, outcome: Outcome, export: Export) -> Iterator[Coverage]:
        return promises.unjudged(*_as_text(request, outcome, export))

    def assumed(self, request: Call) -> tuple[NoOracle, int] | None:
        return (NoOracle.ASSUMED_RGB, count) if (count := len(request.arguments["images"])) else None

    def scaled(self, export: Export, request: Call) -> list[np.ndarray]:
        files = self.files_of(export.loadable)
        size = (files.get(PROCESSOR) or files.get(PREPROCESSOR) or {}).get("size")
        if not (isinstance(size, dict) and find_spec("PIL")):
            return []
        from PIL import Image

        found = []
        for image in (images := request.arguments["images"]):
            factor = (size.get("shortest_edge") or 0) / min(image.shape[:2]) if not size.get("longest_edge") else 0
            wanted = (
                size.get(key) or int(side * factor + 1e-9) or side
                for key, side in zip(("width", "height"), image.shape[1::-1], strict=True)
            )
            found.append(np.array(Image.fromarray(image).resize(tuple(wanted), Image.Resampling.BICUBIC)))
        return found if any(a.shape != b.shape for a, b in zip(found, images, strict=True)) else []

    def invoke(self, pipeline: Any, method: str, arguments: dict[str, Any], state: CallState) -> Outcome:
        prompt, images = arguments.pop("prompt"), arguments.pop("images")
        collector = TokenCollector() if has_one_sequence(arguments, pipeline.get_generation_config()) else None
        images = [to_tensor(image.data[None]) for image in images]
        arguments |= {"videos": [*map(to_tensor, arguments["videos"])]} if "videos" in arguments else {}
        if template := arguments.pop("chat_template", None):
            pipeline.get_tokenizer().set_chat_template(template)
        clock = arguments.pop("clock", "")
        if arguments.pop("whole", False) and not isinstance(prompt, str):
            state.history = None
            with state.leading_up(VISION), stopped_clock(pipeline.get_tokenizer(), clock):
                images = _lead_up_to(pipeline, prompt, images, state)
        if not isinstance(prompt, str):
            prompt = _continued(state, prompt, prompt.get_messages())
        arguments |= ({"images": images} if images else {}) | ({} if collector is None else {"streamer": collector})
        with stopped_clock(pipeline.get_tokenizer(), clock):
            result = pipeline.generate(prompt, **arguments)
        return Outcome(text=result.texts[0], tokens=None if collector is None else collector.tokens)

    def captured(self, call: Call, result: Any) -> Outcome:
        return Outcome(text=result if isinstance(result, str) else result.fields["texts"][0])

    def stage_of(self, model: str, name: str, number: int) -> str | None:
        if model == LANGUAGE:
            return {"position_ids": "positions", "attention_mask": "positions", "": "reply"}.get(name, "merging")
        return {VISION: PICTURE, TEXT: "reply" if number else "prompt"}.get(model, "merging")

    def suspects(self, export: Export, setup: Setup, request: Call, files: Mapping[str, Any]) -> list[Suspect]:
        found = super().suspects(export, setup, request, files)
        if "chat_template" in request.arguments:
            return found  # The script's own template is its choice, and the reference gets it too.
        ours = export.tokenizer.chat_template
        if (theirs := files.get("chat_template", {}).get("text")) and theirs != ours:
            found.append(Suspect("chat_template", ours, theirs, "chat template", "argument"))
        return found

    def files_of(self, folder: Any) -> dict[str, dict[str, Any]]:
        return super().files_of(folder) | {"chat_template": {"text": genai.Tokenizer(folder).chat_template}}

    def original(self, name: str, export: Export, setup: Setup, request: Call) -> tuple[Expected, Parts]:
        with loading(name) as options:
            import transformers

            kind = transformers.AutoModelForImageTextToText
            model = kind.from_pretrained(name, attn_implementation="eager", **options).eval()
            processor = transformers.AutoProcessor.from_pretrained(name, **trust())
        return OriginalRun(model, processor, request).run()

    def prompt(self, request: Call) -> str:
        return TAG.sub("", prompt_text(request.arguments["prompt"]))

    def pictures(self, request: Call, flow: Flow, files: Mapping[str, Any]) -> dict[str, np.ndarray]:
        settings = files.get(PROCESSOR) or files.get(PREPROCESSOR) or {}
        mean, deviation = (np.array(settings.get(key) or 0.5).reshape(-1) for key in ("image_mean", "image_std"))
        seen = zip(of_model(flow.passes, VISION), encoded_images(request), strict=False)
        found = (_unpacked(next(iter(one.inputs.values())), image, settings) for one, image in seen)
        levels = {n: np.nan_to_num(x * deviation + mean).clip(0, 1) for n, x in enumerate(found) if x is not None}
        return {f"Picture {n}, as the model saw it": (x * 255).astype(np.uint8) for n, x in levels.items()}


def _as_text(request: Call, outcome: Outcome, export: Export) -> tuple[Request, Answer]:
    """A text pipeline's promises hold here too. The prompt's ids are not known, so n-grams count from the reply."""
    own = Describer().fields(export.generation_config())
    settings = (defaults("GenerationConfig") if "generation_config" in request.arguments else own) | in_force(request)
    settings["stop_token_ids"] = settings["stop_token_ids"] or own["stop_token_ids"]
    return Request(0, 0, 0, 1, [], settings), Answer(outcome.tokens, outcome.text or "")


def _continued(state: CallState, given: Any, messages: list[dict[str, Any]]) -> Any:
    """GenAI keeps a conversation's pictures with its ChatHistory, so one of them serves all calls."""
    state.history = given if state.history is None else state.history
    return brought_to(state.history, messages)


def _lead_up_to(pipeline: Any, chat: Any, images: list[Any], state: CallState) -> list[Any]:
    """Give GenAI the pictures of earlier turns, which it takes only with their own turn. Return the last turn's."""
    messages, given = chat.get_messages(), 0
    for end, message in enumerate(messages[:-1], start=1):
        count = max([given, *(int(number) + 1 for number in TAG.findall(message["content"]))])
        if message["role"] == "user" and count > given:
            pipeline.generate(_continued(state, chat, messages[:end]), images=images[given:count], max_new_tokens=1)
            given = count
    if given:
        # Once a message has been taken back, GenAI reads the whole conversation again.
        pipeline.generate(_continued(state, chat, [*messages[:-1], {"role": "user", "content": "?"}]), max_new_tokens=1)
    _continued(state, chat, messages)
    return images[given:]


def _unpacked(pixels: np.ndarray, image: np.ndarray, settings: Mapping[str, Any]) -> np.ndarray | None:
    """Return a vision encoder's input as [height, width, 3]. Qwen's patches are laid out in the image's proportions."""
    if pixels.ndim >= 4 and pixels.shape[-3] == 3:
        return np.concatenate([*pixels.reshape(-1, *pixels.shape[-3:])], axis=2).transpose(1, 2, 0)
    size, merge = settings.get("patch_size") or 14, settings.get("merge_size") or 2
    if pixels.ndim != 2 or pixels.shape[1] % (3 * size * size) or len(pixels) % merge**2:
        return None
    patches = pixels.reshape(len(pixels), 3, -1, size, size)[:, :, 0]
    tiles = patches.reshape(-1, merge, merge, 3, size, size).transpose(0, 1, 4, 2, 5, 3)
    tiles = tiles.reshape(len(tiles), merge * size, merge * size, 3)
    widths = [width for width in range(1, len(tiles) + 1) if len(tiles) % width == 0]
    width = min(widths, key=lambda n: abs(np.log(n * n / len(tiles) * image.shape[0] / image.shape[1])))
    return np.concatenate([np.concatenate(row, axis=1) for row in tiles.reshape(-1, width, *tiles.shape[1:])])
