"""Texts, pictures and sounds to give a model, made from a seed."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ovdebug.recipe.prompts import BUILT_IN
from ovdebug.runners.media import SAMPLE_RATE
from ovdebug.tokens.vocabulary import token_ids

# What tokenizers and templates get wrong.
ODD_TEXTS = {
    "leading and repeated spaces": "  Two spaces,   then three.\n\n\tA tab , and one at the end ",
    "Chinese, Japanese and Korean": "今天天气很好。こんにちは、世界。안녕하세요.",
    "emoji and combining marks": "Hi \U0001f44b\U0001f3fd \U0001f469\u200d\U0001f4bb cafe\u0301 \ufb01n 1\u00bd",
    "digits and code": 'x=1234567.89; if (a<b && c) { return "it\'s"; } {{ y }}',
}
# The first two formants of five vowels, in Hz.
_VOWELS = ((730, 1090), (270, 2290), (300, 870), (530, 1840), (570, 840))


@dataclass(eq=False)
class Inputs:
    random: np.random.Generator

    def sentence(self) -> str:
        return str(self.random.choice(BUILT_IN))

    def text(self, sentences: int) -> str:
        return " ".join(self.sentence() for _ in range(sentences))

    def ids(self, tokenizer: Any, length: int) -> np.ndarray:
        """Return a prompt of exactly so many tokens. Its start is its own, so that a prefix cache has none of it."""
        text = f"{self.random.integers(100, 1000)}. {self.text(length // 4 + 1)}"
        return np.array([token_ids(tokenizer.encode(text))[:length]], np.int64)

    def picture(self, height: int, width: int) -> np.ndarray:
        """Return fine stripes over slopes of colour, which show how a picture was resized."""
        y, x = np.mgrid[:height, :width]
        planes = [255 * (x % 2), 255 * y // height, 255 * (x + y) // (height + width)]
        return np.stack([planes[one] for one in self.random.permutation(3)], -1).astype(np.uint8)

    def sound(self, seconds: float) -> np.ndarray:
        """Return a voice that babbles vowels, five a second."""
        time, syllables = np.arange(SAMPLE_RATE // 5) / SAMPLE_RATE, []
        for _ in range(round(5 * seconds)):
            harmonics = self.random.uniform(100, 220) * np.arange(1, 20)
            formants = np.array(_VOWELS[self.random.integers(len(_VOWELS))])
            weights = (1 / (1 + ((harmonics[:, None] - formants) / 90) ** 2)).sum(1)
            voice = weights @ np.sin(2 * np.pi * harmonics[:, None] * time)
            syllables.append(0.3 * voice / np.abs(voice).max() * np.hanning(len(time)))
        return np.concatenate(syllables).astype(np.float32)
