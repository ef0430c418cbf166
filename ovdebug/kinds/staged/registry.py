"""The kinds, by the name of GenAI's class."""

from ovdebug.kinds.embedding import Embedding, Rerank
from ovdebug.kinds.image import Image
from ovdebug.kinds.speech import Speech
from ovdebug.kinds.staged.kind import StagedKind
from ovdebug.kinds.vision_language.kind import VisionLanguage

STAGED_KINDS: dict[str, StagedKind] = {
    kind.pipeline: kind for kind in (VisionLanguage(), Speech(), Embedding(), Rerank(), Image())
}
