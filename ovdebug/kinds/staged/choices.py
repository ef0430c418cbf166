"""A reply that was sampled, penalised or searched, against the logits that the baseline gives for its own tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ovdebug.checks.sampler import Sampler
from ovdebug.experiments.data import Call, Setup
from ovdebug.experiments.lab import Lab
from ovdebug.kinds.draws import Drawn
from ovdebug.kinds.staged import jobs
from ovdebug.kinds.staged.kind import StagedKind
from ovdebug.kinds.text.requests import GREEDY
from ovdebug.models.exports import Export
from ovdebug.runners.pipelines.ends import Pass, of_model


@dataclass(frozen=True)
class Follower:
    """`request` is made alone in the baseline `setup`, which is made to take given tokens."""

    lab: Lab
    kind: StagedKind
    export: Export
    setup: Setup
    request: Call

    def read(self, sampler: Sampler, tokens: Sequence[int], limit: float) -> Drawn:
        decoder = self.kind.decoder or ""
        start = self.lab.compute("Reading the logits", jobs.follow, self.setup, self._of_length(1), [], 0)
        # The passes before the last lead up to the first token, as Whisper's that tells the language does.
        *earlier, first = of_model(start.passes, decoder)
        forced = [*(Pass(decoder) for _ in earlier), *self._forcing(tokens, first.outputs["logits"].shape)]
        doing = "Reading logits with your tokens forced"
        flow = self.lab.compute(doing, jobs.follow, self.setup, self._of_length(len(tokens)), forced, 0)
        rows = [one.outputs["logits"].reshape(-1).copy() for one in of_model(flow.passes, decoder)[len(earlier) :]]
        for step, row in enumerate(rows):
            row[self.kind.suppressed(self.export, self.request, step)] = -np.inf
        return Drawn.read(sampler, self.kind.prompt_ids(flow), tokens[: len(rows)], lambda: rows[: len(tokens)], limit)

    def _of_length(self, count: int) -> Call:
        return self.request.changed(**GREEDY, max_new_tokens=count, ignore_eos=True, stop_strings=set())

    def _forcing(self, tokens: Sequence[int], shape: tuple[int, ...]) -> Iterator[Pass]:
        for token in tokens:
            logits = np.zeros(shape, np.int8)
            logits[..., token] = 100
            yield Pass(self.kind.decoder or "", outputs={"logits": logits})
