"""The sampler's oracle against transformers' logits processors, and its test against samplers that are off."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovdebug.checks.precision import AGREEMENT
from ovdebug.checks.sampler import Sampler
from ovdebug.kinds import draws
from ovdebug.kinds.draws import Drawn

SIZE = 40
IDS = st.lists(st.integers(0, SIZE - 1), max_size=12)
SAMPLERS = st.builds(
    Sampler,
    do_sample=st.just(True),
    temperature=st.floats(0.2, 2),
    top_k=st.sampled_from([0, 1, 5, 100]),
    top_p=st.sampled_from([1.0, 0.9, 0.4]),
    min_p=st.sampled_from([0.0, 0.1]),
    repetition_penalty=st.sampled_from([1.0, 1.4]),
    no_repeat_ngram_size=st.sampled_from([0, 1, 2]),
)


def in_transformers(sampler, logits, earlier):
    import torch
    from transformers import generation as hf

    steps = [hf.RepetitionPenaltyLogitsProcessor(sampler.repetition_penalty)]
    steps += [hf.NoRepeatNGramLogitsProcessor(size)] if (size := sampler.no_repeat_ngram_size) else []
    steps += [hf.TemperatureLogitsWarper(sampler.temperature), hf.TopKLogitsWarper(sampler.top_k or SIZE)]
    steps += [hf.TopPLogitsWarper(sampler.top_p), hf.MinPLogitsWarper(sampler.min_p)]
    return hf.LogitsProcessorList(steps)(torch.tensor([earlier]), torch.tensor(logits[None])).softmax(-1)[0].numpy()


@given(SAMPLERS, st.integers(0, 1000), IDS, IDS)
def test_each_token_has_the_chance_that_transformers_gives_it(sampler, seed, prompt, reply):
    logits, prompt = np.random.default_rng(seed).normal(0, 2, SIZE), [0, *prompt]
    wanted, scores = in_transformers(sampler, logits, [*prompt, *reply]), sampler.scores(logits, prompt, reply)
    assert [sampler.chance(scores, token) for token in range(SIZE)] == pytest.approx(wanted, abs=1e-9)
    assert all(sampler.excludes(scores, token, 0) is None for token in np.flatnonzero(wanted))
    assert sum(sampler.excludes(scores, token, 0) is None for token in range(SIZE)) <= np.count_nonzero(wanted) + 1


def test_the_additive_penalties_count_only_the_reply_and_lower_a_negative_logit_too():
    scores = Sampler(presence_penalty=1, frequency_penalty=0.5).scores(np.array([3.0, -3, 1]), [2], [0, 1, 1])
    assert scores.tolist() == [1.5, -5, 1]


def test_a_token_just_beyond_an_edge_is_excused_only_by_rounding():
    sampler, scores = Sampler(do_sample=True, top_k=2), np.array([3, 2, 1.9, 0])
    assert [sampler.excludes(scores, 2, slack) for slack in (0.05, 0.2)] == ["top_k", None]


def judged(asked, used, seed):
    """Return the symptom of a sampler that is `used` on random logits in the place of the one that was `asked` for."""

    def reply(seed):
        random, tokens = np.random.default_rng(seed), []
        rows = random.normal(0, 2, (draws.LENGTH, SIZE))
        for row in rows:
            chances = [used.chance(used.scores(row, [0], tokens), token) for token in range(SIZE)]
            tokens.append(int(random.choice(SIZE, p=chances)))
        return Drawn.read(asked, [0], tokens, lambda: rows, AGREEMENT)

    own = reply(seed)
    more = lambda seeds: (reply([seed, one]) for one in seeds)  # noqa: E731
    return draws.of_tokens(own, str) or draws.of_distribution(own, asked, 1, True, more, str)


@pytest.mark.parametrize(
    ("setting", "asked", "used"),
    [
        ("temperature", {"temperature": 0.8}, {"temperature": 0.4}),
        ("temperature", {"temperature": 0.8}, {"temperature": 1.2}),
        ("top_p", {"top_p": 0.8}, {}),
        ("repetition_penalty", {"repetition_penalty": 1.3}, {}),
        ("presence_penalty", {"presence_penalty": 1.0}, {}),
    ],
)
def test_a_sampler_that_is_off_is_found_by_its_setting_and_a_right_one_is_not(setting, asked, used):
    asked, used = Sampler(True, **asked), Sampler(True, **used)
    assert [judged(asked, used, seed).seen.setting for seed in range(2)] == [setting] * 2
    assert [judged(asked, asked, seed) for seed in range(2)] == [None] * 2
