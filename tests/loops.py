"""Decoding loops as users write them, each right unless it is given a `slip`."""

import numpy as np
import openvino as ov

from tests.models import F32

COUNT = 8


def request_for(model, properties=F32):
    return ov.Core().compile_model(model / "openvino_model.xml", "CPU", properties).create_infer_request()


def feed(request, ids, mask, positions, beams=(0,)):
    """Return the logits."""
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
    inputs = {name: np.array(values, np.int64) for name, values in inputs.items()}
    return request.infer(inputs | {"beam_idx": np.array(beams, np.int32)})["logits"]


def greedy(logits):
    return int(logits.argmax())


def one_by_one(request, prompt, slip=None, choose=greedy, count=COUNT):
    if slip != "no reset":
        request.reset_state()
    fed, seen, reply = prompt, 0, []
    for step in range(count):
        if slip == "reset each step":
            request.reset_state()
            seen = 0
        first = {"positions restart": 0, "positions ahead": seen + 3 * bool(step)}.get(slip, seen)
        seen += len(fed)
        mask = np.ones((1, len(fed) if slip == "short mask" else seen))
        mask[0, : -1 if slip == "mask hides the past" and step else 0] = 0
        logits = feed(request, [fed], mask, [range(first, first + len(fed))])
        reply.append(choose(logits[0, 0 if slip == "first row" else -1]))
        fed = reply[-1:]
    return reply


def all_again(request, prompt, slip=None):
    """Each step feeds the whole sequence."""
    ids = [*prompt]
    request.reset_state()
    for _ in range(COUNT):
        if slip != "fed again":
            request.reset_state()
        ids.append(greedy(feed(request, [ids], np.ones((1, len(ids))), [range(len(ids))])[0, -1]))
    return ids[len(prompt) :]


def in_a_batch(request, prompts, slip=None):
    request.reset_state()
    pads = [[0] * (max(map(len, prompts)) - len(one)) for one in prompts]
    ids = np.array([x + pad if slip == "right padding" else pad + x for x, pad in zip(prompts, pads, strict=True)])
    mask, replies = np.ones_like(ids) if slip == "padding shown" else (ids != 0).astype(int), []
    for _ in range(COUNT):
        beams = [0] * len(ids) if slip == "beam_idx" and replies else range(len(ids))
        logits = feed(request, ids, mask, np.maximum(mask.cumsum(1) - 1, 0)[:, -ids.shape[1] :], beams)
        ids = logits[[0] * len(ids) if slip == "first sequence" else slice(None), -1:].argmax(-1)
        mask = np.hstack([mask, np.ones_like(ids)])
        replies.append(ids[:, 0])
    return np.transpose(replies).tolist()


def with_beams(request, prompt, slip=None, width=3):
    request.reset_state()
    ids, parents, scores = np.array([prompt] * width), range(width), np.array([0, *[-1e9] * (width - 1)])
    rows = [[]] * width
    for step in range(COUNT):
        length = len(prompt) + step
        positions = [range(length - ids.shape[1], length)] * width
        logits = feed(request, ids, np.ones((width, length)), positions, range(width) if slip else parents)[:, -1]
        every = scores[:, None] + logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        parents, tokens = np.unravel_index(np.argsort(-every, axis=None)[:width], every.shape)
        scores, ids = every[parents, tokens], tokens[:, None]
        rows = [[*rows[parent], int(token)] for parent, token in zip(parents, tokens, strict=True)]
    return rows[0]
