"""What both sides share: the names of the models and files, and where a request has its pictures."""

import re
from dataclasses import replace

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import Call
from ovdebug.tokens.chat import Chat

TEXT, LANGUAGE = "text_embeddings_model", "language_model"
VISION, MERGER = "vision_embeddings_model", "vision_embeddings_merger_model"
PROCESSOR, PREPROCESSOR = "processor_config.json", "preprocessor_config.json"
# GenAI's mark for the image of this number, and the models' own marks for the next image.
TAG = re.compile(r"<ov_genai_image_(\d+)>")
_OWN_TAG = re.compile(r"<image>|<\|vision_start\|><\|image_pad\|><\|vision_end\|>|<start_of_image>")


def with_tags(chat: Chat, count: int) -> Chat:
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
            seen = max([seen, *(int(number) + 1 for number in TAG.findall(content))])
            content = _OWN_TAG.sub(tag, content)
        messages.append(message | {"content": content})
    if seen > count:
        raise OvdebugError(f"The messages have places for {seen} images, but there are {count}. Give one for each.")
    if last := next((one for one in reversed(messages) if one["role"] == "user"), None):
        last["content"] = "".join(tag() for _ in range(count - seen)) + last["content"]
    return replace(chat, messages=messages)


def encoded_images(request: Call) -> list[np.ndarray]:
    """GenAI encodes one picture at a time, and in a conversation each only once."""
    images = request.arguments["images"]
    if not isinstance(request.arguments["prompt"], Chat):
        return images
    return [x for n, x in enumerate(images) if not any(np.array_equal(x, y) for y in images[:n])]
