"""What would the model have said, had it taken its second choice?"""

import ovdebug as od

stepper = od.Stepper("HuggingFaceTB/SmolLM2-135M-Instruct", weights="int4").start("Why is the sky blue?")
steps = list(stepper.generate(10))
print(*steps, stepper.text, sep="\n")

closest = min(steps, key=lambda step: step.margin)
stepper.rewind(len(steps) - closest.index)
print(stepper.step(force=closest.top(2)[1].token_id))
list(stepper.generate(8))
print(stepper.text)
od.print_tensor("keys of block 0", stepper.kv(0).key)
