"""Which tokens does this prompt really end with?"""

import ovdebug as od

stepper = od.Stepper("HuggingFaceTB/SmolLM2-135M-Instruct", weights="int4").start("Name this bird: 🦩")
print(od.print_token_id(stepper.prompt_ids, "prompt", 11, stepper.tokenizer))
