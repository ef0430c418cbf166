"""An original that is streamed from its checkpoint, or given a guess of its reply, computes what transformers does."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from ovdebug.runners.pytorch import streaming
from ovdebug.runners.pytorch.language import Transformers
from ovdebug.runners.pytorch.stepper import OriginalStepper
from ovdebug.traces.patterns import EVERY_LAYER
from tests import architectures, models

IDS, STEPS = list(range(5, 25)), 8


@pytest.fixture(scope="module", params=["llama", "gemma3_text", "gpt2", "opt", "qwen3_moe", "lfm2"])
def original(request, tmp_path_factory):
    """In bf16 and in several files, as large models are."""
    folder, tokenizer = tmp_path_factory.mktemp("original"), models.make_tokenizer()
    made = architectures.random_model(request.param, len(tokenizer))
    made.to(torch.bfloat16).save_pretrained(folder, max_shard_size="100KB")
    tokenizer.save_pretrained(folder)
    return folder


def replied(model, guess, forced=False):
    seen, passes = {}, []
    stepper = OriginalStepper(model, EVERY_LAYER, lambda event: seen.update({(event.step, event.name): event.array}))
    with model.model.register_forward_hook(lambda *_: passes.append(None)):
        stepper.start(IDS).reply(guess, STEPS, forced)
    # An expert's rows are those that went to it, which no IR has.
    return stepper.tokens, {key: values for key, values in seen.items() if ".experts." not in key[1]}, len(passes)


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key, values in theirs.items():
        np.testing.assert_allclose(ours[key], values, atol=1e-4 * np.abs(values).max(), err_msg=str(key), strict=True)


def test_a_streamed_original_holds_no_matrix_and_gives_transformers_logits(original, monkeypatch):
    monkeypatch.setattr(streaming, "_TILE", 1000)
    oracle = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32, attn_implementation="eager")
    streamed = Transformers(original, streamed=True)
    tokens, seen, _ = replied(streamed, [])
    with torch.no_grad():
        logits = oracle(torch.tensor([IDS + tokens[:-1]])).logits[0, len(IDS) - 1 :].numpy()
    np.testing.assert_allclose([seen[step, "logits"][0, 0] for step in range(STEPS)], logits, atol=1e-4)
    assert all(isinstance(one, streaming.Streamed) for one in streamed.model.parameters() if one.ndim > 1)
    assert streamed.generation == Transformers(original).generation


def test_a_guess_saves_the_passes_that_it_has_right_and_changes_nothing(original):
    model = Transformers(original)
    tokens, stepwise, passes = replied(model, [])
    is_hybrid, wrong = "lfm2" in model.model.config.model_type, [token + 1 for token in tokens]
    assert passes == STEPS
    for guess, wanted in ((tokens, 2), (tokens[:4] + wrong[4:], 5), (wrong, STEPS), (tokens[:3], 6)):
        ours, seen, passes = replied(model, guess)
        assert (ours, passes) == (tokens, STEPS if is_hybrid else wanted)
        assert_same(seen, stepwise)


def test_forced_tokens_are_read_in_one_pass_and_a_stop_token_ends_only_a_free_reply():
    model = Transformers(models.tiny(variant="original"))
    tokens = replied(model, [])[0]
    model.generation["stop_token_ids"] = [tokens[3]]
    assert replied(model, tokens)[0] == tokens[: tokens.index(tokens[3]) + 1]
    forced = [*tokens[:4], 9, 8, 7, 6]
    ours, seen, passes = replied(model, forced, forced=True)
    with torch.no_grad():
        last = model.model(torch.tensor([IDS + forced[:-1]])).logits[0, -1].numpy()
    assert (ours, passes) == (forced, 2)
    np.testing.assert_allclose(seen[STEPS - 1, "logits"][0, 0], last, atol=1e-4)
