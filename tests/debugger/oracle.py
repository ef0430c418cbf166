"""What transformers makes of the tiny Llama."""

from functools import cache

from tests.models import tiny

PROMPT = "Why is the sky"


@cache
def original():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = tiny("llama", "original")
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def forward(tokens):
    """Run transformers on the prompt and these tokens, in one pass."""
    return cached_forward(*tokens)


@cache
def cached_forward(*tokens):
    import torch

    model, tokenizer = original()
    with torch.no_grad():
        return model(torch.tensor([[*tokenizer.encode(PROMPT), *tokens]]), output_hidden_states=True, use_cache=True)


def greedy(count, start=()):
    tokens = list(start)
    while len(tokens) < count:
        tokens.append(int(forward(tokens).logits[0, -1].argmax()))
    return tokens
