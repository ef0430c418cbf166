import ast
import copy
import gc
import os
import shutil
import weakref

import numpy as np
import openvino_genai
import pytest
import torch
import transformers

import ovdebug
from ovdebug.files import file_stem
from ovdebug.models.hub import cache_folder
from ovdebug.recipe import choosing
from ovdebug.recipe.measuring import leads_clearly
from ovdebug.recipe.prompts import BUILT_IN, split_prompts
from ovdebug.recipe.results import Measurement, Recipe, WeightCost
from ovdebug.recipe.scripts import Script
from ovdebug.report.recipes import recipe_text
from ovdebug.runners.pytorch.costs import kl_shares, linear_shapes, record_replies
from ovdebug.runners.pytorch.language import Transformers
from tests import commands
from tests.models import tiny

PROMPTS = BUILT_IN[:9]


@pytest.fixture(autouse=True)
def one_thread():
    """On models this small, torch's threads mostly wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def torch_kl(model, original, replies):
    """The oracle: mean KL over the replies' tokens, one unpadded sequence at a time."""
    kls = []
    with torch.no_grad():
        for reply in replies:
            ids, count = torch.tensor([reply.fed]), len(reply.tokens)
            actual, expected = (one(ids).logits[0, -count:].double().log_softmax(-1) for one in (model, original))
            kls.append((expected.exp() * (expected - actual)).sum(-1))
    return float(torch.cat(kls).mean())


@pytest.fixture(scope="module")
def contest(tmp_path_factory):
    """Run the command on a tiny model that both caches know by an id, then run the script that it wrote."""
    folder = tmp_path_factory.mktemp("recipe")
    repository, revision = folder / "hub" / "models--owner--tiny", "0" * 40
    shutil.copytree(tiny("qwen3", "original"), repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(revision)
    for variant in ("fp32", "int4"):
        name = f"{file_stem('owner/tiny')}-{variant}"
        shutil.copytree(tiny("qwen3", variant), folder / "cache" / cache_folder().name / name)
    (folder / "prompts.txt").write_text("\n".join(PROMPTS))
    places = {"HF_HOME": str(folder), "HF_HUB_CACHE": str(folder / "hub"), "OMP_NUM_THREADS": "1"}
    places |= {"OVDEBUG_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}
    where = {"cwd": folder, "env": os.environ | places}

    result = commands.ovdebug(
        "recipe", "owner/tiny", "--output", "r.py", "--prompts", "prompts.txt", "--budget", 10, "--json", **where
    )
    assert result.returncode == 0, result.stderr
    built = commands.python("r.py", "built", "--from", tiny("qwen3", "fp32"), **where)
    assert built.returncode == 0, built.stderr
    return commands.strict_json(result), folder


@pytest.mark.slow
def test_both_recipes_spend_the_budget_and_the_lowest_kl_wins(contest):
    report, _ = contest
    plain = (tiny("qwen3", "int4") / "openvino_model.bin").stat().st_size

    assert report["plain"]["bytes"] == plain
    for name in ("ours", "nncf"):
        assert 1.05 * plain < report[name]["bytes"] <= 1.1 * plain
        assert report[name]["kl"] < report["plain"]["kl"]
    assert report["winner"] == min(("ours", "nncf"), key=lambda name: report[name]["kl"])
    added = sum(weight["extra_bytes"] for weight in report["weights"] if weight["kept"])
    assert report["ours"]["bytes"] - plain == pytest.approx(added, abs=100)


def test_the_script_alone_builds_the_model_that_was_measured(contest):
    report, folder = contest
    winner, original, kls = report[report["winner"]], Transformers(tiny("qwen3", "original")), []
    stepper = ovdebug.Stepper(folder / "built")
    for prompt in PROMPTS[2::3]:
        ids = original.encode(prompt)
        whole = original.model.generate(torch.tensor([ids]), max_new_tokens=32, do_sample=False)
        expected = original.model(whole).logits[0, len(ids) - 1 : -1].detach().log_softmax(-1)
        stepper.start(ids)
        actual = torch.tensor(np.stack([stepper.step(token).logits for token in whole[0, len(ids) :].tolist()]))
        kls += (expected.exp() * (expected - actual.log_softmax(-1))).sum(-1).tolist()

    assert (folder / "built" / "openvino_model.bin").stat().st_size == winner["bytes"]
    assert np.mean(kls) == pytest.approx(winner["kl"], rel=1e-3)
    assert openvino_genai.LLMPipeline(folder / "built", "CPU").generate("Why?", max_new_tokens=8, ignore_eos=True)
    assert not list(folder.glob(".partial*"))


def test_the_script_is_calibrated_on_no_unseen_prompt_and_overwrites_nothing(contest):
    _, folder = contest
    script, original = (folder / "r.py").read_text(), Transformers(tiny("qwen3", "original"))

    used = [" ".join(map(str, original.encode(prompt))) in script for prompt in PROMPTS]
    again = commands.python("r.py", "built", cwd=folder)

    assert used == [True, True, False] * 3
    assert again.returncode == 2
    assert "built exists" in again.stderr


@pytest.mark.parametrize("family", ["phi3", "gemma3_text"])
def test_shares_match_finite_differences_and_add_up_to_the_kl(family, tmp_path):
    reference, weights = Transformers(tiny(family, "original")), ovdebug.weights(tiny(family, "int4"))
    original, model = copy.deepcopy(reference.model), copy.deepcopy(reference.model)
    replies = record_replies(reference, PROMPTS[:4], 8, tmp_path)

    costs = choosing.rank(reference, weights, replies)

    def kl_at(everywhere, **gates):
        for cost in costs:
            true, rounded = original.get_submodule(cost.name).weight, torch.tensor(weights[cost.name].dequantise())
            model.get_submodule(cost.name).weight.data = true.data.lerp(rounded, gates.get(cost.name, everywhere))
        return torch_kl(model, original, replies)

    assert {cost.name for cost in costs} == {name for name in weights if ".layers." in name}
    assert sum(cost.kl for cost in costs) == pytest.approx(kl_at(1.0), rel=0.25)
    for cost in (costs[0], costs[len(costs) // 2]):
        slope = (kl_at(0.5, **{cost.name: 0.55}) - kl_at(0.5, **{cost.name: 0.45})) / 0.1
        assert cost.kl == pytest.approx(slope, rel=0.02)


def test_a_badly_rounded_weight_that_is_stored_transposed_costs_most(tmp_path):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=352, n_embd=32, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(tiny("llama", "original")).save_pretrained(tmp_path)
    reference, bad = Transformers(tmp_path), "transformer.h.1.mlp.c_fc"
    steps = {name: 0.05 if name == bad else 0.005 for name in linear_shapes(reference) if name != "lm_head"}
    rounded = {name: (np.round(reference.matrix(name) / step) * step).copy for name, step in steps.items()}

    shares = kl_shares(reference, rounded, record_replies(reference, PROMPTS[:3], 4, tmp_path))

    assert shares[bad] > 0.8 * sum(shares.values()) > 0


def test_ranking_lets_go_of_the_reference(tmp_path):
    reference = Transformers(tiny("llama", "original"))
    weight = weakref.ref(reference.model.lm_head.weight)

    choosing.rank(reference, ovdebug.weights(tiny("llama", "int4")), record_replies(reference, ["Why?"], 2, tmp_path))
    del reference
    gc.collect()

    assert weight() is None


def test_the_budget_skips_what_does_not_fit_or_gain():
    costs = [WeightCost("a", 9, 60), WeightCost("b", 5, 50), WeightCost("c", 1, 30), WeightCost("d", -1, 5)]

    assert [cost.name for cost in choosing.spend(costs, 100) if cost.kept] == ["a", "c"]


def test_a_plain_winner_and_an_unclear_lead_are_said():
    plain, near, far = (Measurement("plain", 9, np.mean(k), 1, k) for k in [(1, 2, 3), (3, 1, 3), (2, 3.1, 3.9)])
    recipe = Recipe("m", "r", 10, 6, 3, 96, plain, near, far, "plain", leads_clearly(plain, near), (), (), None)

    assert leads_clearly(plain, far)
    assert "Neither recipe improves" in recipe_text(recipe)
    assert "within the spread" in recipe_text(recipe)


def test_names_stay_text_in_the_script():
    odd = 'C:\\new\\"""\'\n# </settings>\nraise SystemExit é'

    body = ast.parse(Script(odd, {}, {odd: odd}, [odd]).text).body

    named = [node for node in body if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)]
    values = {node.targets[0].id: ast.literal_eval(node.value) for node in named}
    assert (values["ORIGINAL"], values["KEEP_INT8"], values["RUNTIME_OPTIONS"]) == (odd, [odd], {odd: odd})


def test_a_repeated_prompt_is_not_both_seen_and_unseen():
    seen, unseen = split_prompts([*"abcdefg", " a ", "b", "c"])

    assert sorted(seen + unseen) == [*"abcdefg"]


@pytest.mark.parametrize(
    ("variant", "reference", "given", "message"),
    [
        ("int8", ("llama", "original"), {}, "no int4 or nf4 weights"),
        ("int4", None, {}, "none was given"),
        ("int4", ("llama", "fp32"), {}, "is not one"),
        ("int4", ("qwen3", "original"), {}, "are unrelated"),
        ("int4", ("llama", "original"), {"budget": float("nan")}, "0 or more"),
        ("int4", ("llama", "original"), {"prompts": ["same"] * 9}, "at least 6 different"),
        ("int4", ("llama", "original"), {"prompts": [*"abcde", "long " * 600]}, "512 positions"),
    ],
)
def test_bad_input_is_refused(variant, reference, given, message):
    with pytest.raises(ovdebug.OvdebugError, match=message):
        ovdebug.find_recipe(tiny("llama", variant), reference and tiny(*reference), **given)


@pytest.mark.parametrize(("name", "words"), [("model", "such as recipe.py"), ("nncf.py", "hide the package")])
def test_a_bad_output_is_refused_before_the_work(name, words, tmp_path):
    commands.assert_refused(commands.ovdebug("recipe", tiny("llama", "int4"), "--output", tmp_path / name), words)
