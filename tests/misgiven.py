"""Replies that a model gives when something is wrong between the request and the model."""

from dataclasses import dataclass, field

import numpy as np
import openvino as ov
import openvino_genai as genai

from tests import loops


@dataclass
class Made:
    """The arguments of `diagnose` for a reply, and the words that must be in its finding."""

    arguments: dict
    words: str
    setting: str | None = None
    right: str = field(default="", repr=False)


class Maker:
    def __init__(self, model, count, properties):
        self.model, self.count, self.properties = model, count, properties
        self.pipe = genai.LLMPipeline(model, "CPU", ATTENTION_BACKEND="SDPA", **properties)
        self.tokenizer = self.pipe.get_tokenizer()

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).input_ids.data[0].tolist()

    def rendered(self, *turns):
        roles = ["user", "assistant"] * len(turns)
        turns = [
            x if isinstance(x, dict) else {"role": role, "content": x} for x, role in zip(turns, roles, strict=False)
        ]
        return self.tokenizer.apply_chat_template(turns, True)

    def tokens(self, ids, **settings):
        return self.pipe.generate(ov.Tensor(np.array([ids])), **{"max_new_tokens": self.count} | settings).tokens[0]

    def reply(self, fed, **settings):
        return self.tokenizer.decode(self.tokens(self.encode(fed) if isinstance(fed, str) else fed, **settings))

    def faults(self, prompt, system, earlier):
        """Return a reply for each known fault. `earlier` is a prompt that this one follows in a chat."""
        text = self.rendered(prompt)
        ids, first = self.encode(text), self.reply(self.rendered(earlier))
        chat = [{"role": "user", "content": earlier}, {"role": "assistant", "content": first}]
        with_system = self.rendered({"role": "system", "content": system}, {"role": "user", "content": prompt})
        request = loops.request_for(self.model, self.properties)
        loops.one_by_one(
            request, self.encode(self.rendered(earlier)), count=len(self.tokens(self.encode(self.rendered(earlier))))
        )
        stale = self.tokenizer.decode(loops.one_by_one(request, ids, "no reset", count=self.count))
        nans = self.tokenizer.decode([*self.tokens(ids)[:4], *[0] * 8], skip_special_tokens=False)

        def one(reply, words, setting=None, meant=text, **more):
            return Made({"prompt": prompt, "reply": reply} | more, words, setting, self.reply(meant))

        def after_the_first(reply):
            arguments = {"prompt": [earlier, prompt], "reply": [first, reply]}
            return Made(arguments, "previous request's state", right=self.reply(text))

        return {
            "no template": one(self.reply(prompt), "template was not applied"),
            "template twice": one(self.reply(self.rendered(text)), "applied twice"),
            "lost system message": one(self.reply(text), "system message was lost", meant=with_system, system=system),
            "lost turn": one(
                self.reply(text), "conversation was lost", meant=self.rendered(earlier, first, prompt), messages=chat
            ),
            "missing BOS": one(self.reply(ids[1:]), "(BOS) was missing"),
            "doubled BOS": one(self.reply([ids[0], *ids]), "(BOS) was doubled"),
            "end cut off": one(self.reply(ids[:-8]), "cut short"),
            "start cut off": one(self.reply(ids[-10:]), "cut short"),
            "penalty": one(self.reply(ids, repetition_penalty=1.5), "repetition_penalty", "repetition_penalty"),
            "chat left open": after_the_first(self.reply(self.rendered(earlier, first, prompt))),
            "state not reset": after_the_first(stale),
            "NaN": one(nans, "NaN from token 4"),
        }
