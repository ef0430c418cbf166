"""The kinds, by the name of GenAI's class."""

from ovdebug.kinds.embedding import Embedding, Rerank
from ovdebug.kinds.image import Image
from ovdebug.kinds.speech import Speech
from ovdebug.kinds.staged.kind import Kind
from ovdebug.kinds.vision_language.kind import VisionLanguage

KINDS: dict[str, Kind] = {kind.pipeline: kind for kind in (VisionLanguage(), Speech(), Embedding(), Rerank(), Image())}
