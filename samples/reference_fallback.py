"""Where does the int4 model leave the fp32 one, and is the rest right once it is given the fp32 logits?"""

import tempfile

import ovdebug as od

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def answer(stepper, hook):
    stepper.hooks[:] = [hook]
    with stepper:
        list(stepper.start("What do bees make, and how?").generate(12))
    return stepper.text


with tempfile.TemporaryDirectory() as folder:
    expected = answer(od.Stepper(MODEL, weights="fp32"), od.SaveHook(folder))

    int4 = od.Stepper(MODEL, weights="int4")
    check = od.CheckHook(folder, only="logits", report=None)
    alone = answer(int4, check)
    print(check.mismatches[0], check, sep="\n")

    assisted = answer(int4, od.CheckHook(folder, only="logits", assign=True, report=None))

print("fp32:          ", expected)
print("int4:          ", alone)
print("int4, assigned:", assisted)
