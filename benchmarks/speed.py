"""Speed and memory, each as a ratio to a baseline that is measured in the same run.

python -m benchmarks.speed [GROUP ...]    The groups `growth` and `large` take minutes, and run only when named.
"""

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import ovdebug as od
from benchmarks.timing import extra_memory, in_turns, process, report
from ovdebug.models import hub
from ovdebug.traces.patterns import EVERY_LAYER
from tests import models

PROMPT = "Write a long story about the sea."
TOKENS = 32
RUN_MODEL = (
    "import sys, openvino_genai as g; g.LLMPipeline(sys.argv[1], 'CPU').generate(sys.argv[2], max_new_tokens=32)"
)
RUN_REFERENCE = """
import sys, torch, transformers as t
model = t.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
tokenizer, turn = t.AutoTokenizer.from_pretrained(sys.argv[1]), [{"role": "user", "content": sys.argv[2]}]
turn = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
model.generate(**turn, max_new_tokens=32, do_sample=False)
"""


def close_pair(size):
    expected = np.random.default_rng(0).standard_normal(size, np.float32)
    return expected * np.float32(1 + 2e-6), expected


def comparing(scratch):
    import torch
    from polygraphy.comparator import CompareFunc, IterationResult
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.ERROR
    a, e = close_pair(64 << 20)
    close = {"rtol": 1e-5, "atol": 1e-6}
    results = [IterationResult({"x": x}) for x in (a, e)]
    times = in_turns(
        3,
        ours=lambda: od.assert_close(a, e),
        numpy=lambda: np.testing.assert_allclose(a, e, **close),
        torch=lambda: torch.testing.assert_close(torch.from_numpy(a), torch.from_numpy(e), **close),
        Polygraphy=lambda: CompareFunc.simple(**close)(*results),
    )
    ours, fastest = times.pop("ours"), min(times, key=times.get)
    for peer, seconds in times.items():
        report("`compare`, 64 Mi f32, s", ours, peer, seconds, *(("0.1", 0.1) if peer == fastest else ("",)))
    times = in_turns(9, ours=lambda: od.compare(a, e), dot=lambda: np.dot(a, e))
    report("`compare`, 64 Mi f32, s", times["ours"], "`np.dot`", times["dot"], "2.5", 2.5)
    report("the same, extra MiB", extra_memory(lambda: od.compare(a, e)), "the limit", 32, "1", 1)
    a, e = close_pair(576)
    times = in_turns(2000, ours=lambda: od.compare(a, e), numpy=lambda: np.testing.assert_allclose(a, e, **close))
    report("`compare`, 576 values, µs", times["ours"] * 1e6, "numpy", times["numpy"] * 1e6, "1", 1)


def files(scratch):
    with (scratch / "big.bin").open("wb") as file:
        for _ in range(64):
            close_pair(4 << 20)[0].tofile(file)
    np.save(scratch / "small.npy", np.ones(5))
    idle = process("-c", "import ovdebug.cli, numpy, time; time.sleep(0.3)").private
    for name, count in (("f32", 1 << 28), ("bf16", 1 << 29), ("u4", 1 << 31)):
        cost = process("-m", "ovdebug", "show", scratch / "big.bin", "--dtype", name, "--shape", count)
        report(
            f"`show`, 1 GiB of {name} ({cost.seconds:.1f} s), extra MiB", cost.private - idle, "the limit", 64, "1", 1
        )
    od.save(scratch / "values.txt", close_pair(10**7)[0])
    times = in_turns(2, ours=lambda: od.load(scratch / "values.txt"), numpy=lambda: np.loadtxt(scratch / "values.txt"))
    report("reading 10 M values of text, s", times["ours"], "`np.loadtxt`", times["numpy"], "1", 1)

    def python(*arguments):
        return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    times = in_turns(
        15, ours=python("-m", "ovdebug", "show", scratch / "small.npy"), numpy=python("-c", "import numpy")
    )
    report("`ovdebug show`, small file, s", times["ours"], "`import numpy`", times["numpy"], "2.5", 2.5)


def stepping(stepper, tokens=TOKENS):
    stepper.start(PROMPT)
    for _ in range(tokens):
        stepper.step()


def recording(stepper, folder, tokens=TOKENS):
    with od.record(folder, overwrite=True) as hook:
        stepper.hooks[:] = [hook]
        stepping(stepper, tokens)


def running(scratch):
    import openvino_genai as genai

    int4, limits = hub.export(models.SMOLLM, "int4"), {"max_new_tokens": TOKENS, "ignore_eos": True}
    stepper, sdpa = od.Stepper(int4), genai.LLMPipeline(int4, "CPU", ATTENTION_BACKEND="SDPA")
    tapped = od.Stepper(int4, taps=EVERY_LAYER)

    def watched():
        with od.watch(lambda event: None):
            stepping(stepper)

    # These differ by less than one round does from the next, so they take many rounds.
    works = {"stepper": lambda: stepping(stepper), "pipeline": lambda: sdpa.generate(PROMPT, **limits)}
    times = in_turns(25, **works, watched=watched)
    report("`Stepper`, s", times["stepper"], "`LLMPipeline`, SDPA", times["pipeline"], "1.15", 1.15)
    report("`watch`, idle hook, s", times["watched"], "no hook", times["stepper"], "1.05", 1.05)
    times = in_turns(5, stepper=works["stepper"], recorded=lambda: recording(tapped, scratch / "trace"))
    report("recording every module, s", times["recorded"], "untapped", times["stepper"], "2.5", 2.5)
    with od.open_pipeline(genai.LLMPipeline, int4, taps="model.layers.*", hooks=lambda event: None) as pipe:
        # A scheduler of its own turns the baseline's prefix cache off, so that both read the whole prompt.
        plain = genai.LLMPipeline(int4, "CPU", scheduler_config=genai.SchedulerConfig())
        times = in_turns(
            9, ours=lambda: pipe.generate(PROMPT, **limits), plain=lambda: plain.generate(PROMPT, **limits)
        )
    report("30 block taps in `LLMPipeline`, s", times["ours"], "untapped", times["plain"], "1.3", 1.3)


def diagnose_beside_its_parts(label, source, export):
    model, reference = process("-c", RUN_MODEL, export, PROMPT), process("-c", RUN_REFERENCE, source, PROMPT)
    ours = process("-m", "ovdebug", "diagnose", export, "--reference", source, "-p", PROMPT)
    print(f"<!-- {label}: {ours.output.splitlines()[0]} -->")
    report(f"`diagnose`, {label}, s", ours.seconds, "each side once", model.seconds + reference.seconds, "4", 4)
    report("the same, peak MiB", ours.peak, "the larger side", max(model.peak, reference.peak), "1.5", 1.5)


def diagnosing(scratch):
    diagnose_beside_its_parts("SmolLM2-135M int4", models.SMOLLM, hub.export(models.SMOLLM, "int4"))


def growth(scratch):
    def grown(work, cost):
        for unit, small, large in zip(("s", "MiB"), cost(1), cost(10), strict=True):
            report(f"{work} at 10 times, {unit}", large, "usual size", small, "10", 10)

    def measured(work):
        return in_turns(1, work=work)["work"], extra_memory(work)

    def compare(factor):
        a, e = close_pair(factor * 64 << 20)
        return measured(lambda: od.compare(a, e))

    def diagnose(factor):
        cost = process("-m", "ovdebug", "diagnose", int4, "--reference", scratch / str(factor), "-n", factor * TOKENS)
        return cost.seconds, cost.peak

    int4 = hub.export(models.SMOLLM, "int4")
    tapped = od.Stepper(int4, taps=EVERY_LAYER, KV_CACHE_PRECISION="f32", DYNAMIC_QUANTIZATION_GROUP_SIZE="0")
    grown("`compare`", compare)
    grown("recording", lambda factor: measured(lambda: recording(tapped, scratch / str(factor), factor * TOKENS)))
    grown("`diff`", lambda factor: measured(lambda: od.diff(scratch / str(factor), scratch / str(factor))))
    grown("`diagnose`", diagnose)


def large(scratch):
    medium = "HuggingFaceTB/SmolLM2-360M-Instruct"
    diagnose_beside_its_parts("SmolLM2-360M int8", medium, hub.export(medium, "int8"))
    folder = hub.cache_folder() / "random-1b"
    if not (folder / "int8").is_dir():
        subprocess.run([sys.executable, "-m", "benchmarks.large_model", folder], check=True, capture_output=True)
    diagnose_beside_its_parts("random 1.1 B int8", folder / "source", folder / "int8")


USUAL = (comparing, files, running, diagnosing)


def main():
    warnings.simplefilter("ignore")
    groups = {group.__name__: group for group in (*USUAL, growth, large)}
    if unknown := set(sys.argv[1:]) - set(groups):
        sys.exit(f"No group {unknown.pop()}. Choose from {', '.join(groups)}.")
    print("| Work | Ours | Baseline | Its figure | Ratio | At most | |\n|---|--:|---|--:|--:|--:|---|")
    for group in [groups[name] for name in sys.argv[1:]] or USUAL:
        with tempfile.TemporaryDirectory() as scratch:
            group(Path(scratch))


if __name__ == "__main__":
    main()
