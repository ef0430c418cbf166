"""What logits say: the likeliest tokens, how near the choice was, and how far two models are apart."""

import math
from dataclasses import dataclass

import numpy as np

from ovdebug.tokens.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class Candidate:
    """One possible next token. `text` is escaped for display."""

    token_id: int
    text: str
    probability: float
    logit: float

    def __str__(self) -> str:
        return f"{self.token_id}[{self.text}] {self.probability:.1%}"


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Return log-probabilities along the last axis, in f64. A row with NaN or +Inf gives NaN."""
    with np.errstate(all="ignore"):
        shifted = logits.astype(np.float64)
        shifted -= shifted.max(axis=-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def best_token(logits: np.ndarray) -> int:
    """Return the greedy choice in one row. As in GenAI, a NaN never wins and the lowest id wins a tie."""
    best = int(logits.argmax())
    return int(np.where(np.isnan(logits), -np.inf, logits).argmax()) if np.isnan(logits[best]) else best


def top_ids(logits: np.ndarray, count: int) -> list[int]:
    """Return the ids of the `count` highest logits in one row, highest first."""
    count = min(count, logits.size)
    if count <= 0:
        return []
    scores = np.where(np.isnan(logits), -np.inf, logits)
    contenders = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return contenders[np.argsort(-scores[contenders], kind="stable")[:count]].tolist()


def candidates(logits: np.ndarray, vocabulary: Vocabulary, count: int) -> list[Candidate]:
    """Return the likeliest tokens of one row, best first."""
    ids = top_ids(logits, count)
    chances = np.exp(log_softmax(logits)[ids]).tolist()
    return [Candidate(one, vocabulary.show(one), p, float(logits[one])) for one, p in zip(ids, chances, strict=True)]


def margin(logits: np.ndarray) -> float:
    """Return how far the best logit of one row leads the runner-up; NaN when the row has a NaN."""
    if logits.size < 2 or np.isnan(logits).any():
        return math.nan
    second, best = np.partition(logits, -2)[-2:].tolist()
    return best - second


def kl_divergence(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return KL(expected || actual) in nats for each row of logits."""
    log_actual, log_expected = log_softmax(actual), log_softmax(expected)
    with np.errstate(all="ignore"):
        terms = np.where(log_expected == -np.inf, 0.0, np.exp(log_expected) * (log_expected - log_actual))
    return np.maximum(terms.sum(axis=-1), 0.0)
