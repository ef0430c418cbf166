"""Is the chat template wrong for a prompt? The tokenizers alone can show and confirm that, so it is asked first."""

from dataclasses import replace

from ovdebug.diagnosis.code import inputs
from ovdebug.diagnosis.code.template_file import reference_files
from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.proof import AGAIN, test
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import REFERENCE, Setup
from ovdebug.kinds.text.baseline import Baseline
from ovdebug.kinds.text.example import as_the_reference_reads
from ovdebug.kinds.text.requests import Request
from ovdebug.models.references import is_original
from ovdebug.references.reference import Reference
from ovdebug.runners.prompts import encode_prompt, render_prompt
from ovdebug.runners.pytorch.language import encode_with, load_tokenizer
from ovdebug.tokens.chat import Chat


def ask(baseline: Baseline, reference: Reference, request: Request) -> Finding | None:
    """Return only a confirmed finding. Any other difference in the ids is found later, with the model."""
    own, is_templated, tokenizer = request.prompt, request.settings["apply_chat_template"], baseline.tokenizer
    prompt, templated = as_the_reference_reads(baseline, request)
    if baseline.release or not (baseline.files and reference.location) or isinstance(own, list):
        return None
    if isinstance(prompt, list) or (isinstance(own, Chat) and own.ids is not None):
        return None
    is_self = reference.is_model(baseline.pipeline.model)
    files = reference_files(baseline, reference)
    assert files is not None
    if (rendered := render_prompt(tokenizer, own, is_templated)) == files.rendered(prompt, templated):
        return None
    if is_self and not files.splits_text:
        return None
    setup, ours = Setup(REFERENCE, reference.location), baseline.ids(request)
    doing = "Encoding the prompt as the reference does"
    theirs = files.ids(prompt, templated) if is_self else baseline.lab.compute(doing, _encode, setup, prompt, templated)
    if ours == theirs:
        return None
    if isinstance(prompt, str) and not (templated and files.template):
        change = "leaving the template out", encode_prompt(tokenizer, prompt, False)
        control = AGAIN, encode_prompt(tokenizer, own, is_templated)
    elif files.template:
        chat = prompt if isinstance(prompt, Chat) else Chat([{"role": "user", "content": prompt}])
        change = (
            "giving GenAI the reference's template",
            encode_prompt(tokenizer, replace(chat, template=files.template)),
        )
        again = replace(chat, template=tokenizer.chat_template) if rendered else own
        control = "giving it its own again", encode_prompt(tokenizer, again, is_templated)
    else:
        return None
    proof = test(theirs.__ne__, ours, change, control)
    return inputs.of_other_ids(baseline, request, reference, ours, theirs, proof, None) if proof.holds else None


def _encode(bench: Bench, setup: Setup, prompt: str | Chat, templated: bool) -> list[int]:
    if is_original(setup.model):
        return encode_with(load_tokenizer(setup.model), prompt, templated)
    return encode_prompt(bench.export(setup.model).tokenizer, prompt, templated)
