import pytest

from tests import models


@pytest.fixture(scope="session")
def original():
    """The oracle: the tiny model in transformers."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    class Original:
        model = AutoModelForCausalLM.from_pretrained(models.tiny(variant="original"))
        tokenizer = AutoTokenizer.from_pretrained(models.tiny(variant="original"))

        def ids(self, prompt):
            turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            return self.tokenizer.encode(
                self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
            )

        def reply(self, ids, count, **settings):
            made = self.model.generate(torch.tensor([ids]), max_new_tokens=count, **settings)
            return made[0, len(ids) :].tolist()

    return Original()
