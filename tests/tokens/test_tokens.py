import numpy as np
import openvino as ov
import openvino_genai as genai
import pytest

import ovdebug as od
from ovdebug.tokens.logits import best_token, kl_divergence, margin, top_ids


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return genai.Tokenizer(smollm)


@pytest.mark.parametrize("wrap", [list, np.int32, lambda ids: ov.Tensor(np.array([ids]))])
def test_the_tail_is_shown_with_ids_and_leading_spaces(tokenizer, wrap):
    assert od.print_token_id(wrap([1, 504, 6376]), "out", 2, tokenizer) == "out = 504[The],6376[ sky],"


def test_special_tokens_newlines_and_foreign_ids_show_what_they_are(tokenizer):
    shown = od.print_token_id([2, 198, -100, 2**32 + 504], "x", 99, tokenizer)
    assert shown == r"x = 2[<|im_end|>],198[\n],-100[<not in vocabulary>],4294967800[<not in vocabulary>],"
    assert od.print_token_id([504], "x", 0, tokenizer) == "x = "


def test_pieces_of_a_split_character_show_their_bytes(tokenizer):
    shown = od.print_token_id(tokenizer.encode("🦩").input_ids, "x", 9, tokenizer)
    pieces = [part.partition("[")[2] for part in shown.split("],")]
    assert len(pieces) > 2
    assert "".join(pieces) == r"\xf0\x9f\xa6\xa9"


def test_a_batch_and_an_empty_tokenizer_are_refused(tokenizer, tmp_path):
    with pytest.raises(od.OvdebugError, match="one row"):
        od.print_token_id([[1, 2], [3, 4]], "x", 2, tokenizer)
    with pytest.raises(od.OvdebugError, match="no vocabulary"):
        od.print_token_id([1], "x", 1, genai.Tokenizer(tmp_path))


def test_logit_metrics_equal_torchs():
    import torch

    actual, expected = np.random.default_rng(0).normal(size=(2, 3, 50)) * 5
    logs = [torch.log_softmax(torch.tensor(side), -1) for side in (actual, expected)]
    oracle = torch.nn.functional.kl_div(*logs, log_target=True, reduction="none").sum(-1)
    np.testing.assert_allclose(kl_divergence(actual, expected), oracle)
    assert top_ids(actual[0], 4) == torch.tensor(actual[0]).topk(4).indices.tolist()


def test_a_nan_never_wins_and_spoils_the_margin():
    logits = np.array([np.nan, 1.0, 3.0, 3.0])
    assert (best_token(logits), top_ids(logits, 2)) == (2, [2, 3])
    assert np.isnan(margin(logits))
