"""The kinds of fault that the accuracy benchmark plants, each at a random block and strength."""

import re
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from tests import plants


@dataclass
class Fault:
    """A broken export, how to run it, and the answer that counts as right."""

    folder: object
    cause: str
    layer: str | None = None
    setting: str | None = None
    detail: str = ""
    options: dict = field(default_factory=dict)
    # Of two faults: the other module, which must be named too.
    second: str | None = None


class Site:
    """One export, and a random block of it."""

    def __init__(self, export, folder, random, reply):
        self.export, self.folder, self.random, self.reply = export, folder, random, reply
        self.model = ov.Core().read_model(export / "openvino_model.xml")
        self.kinds = {}
        for op in self.model.get_ordered_ops():
            if match := re.match(r"__module\.([^/]+)", op.get_friendly_name()):
                self.kinds.setdefault(match[1], set()).add(op.get_type_name())
        self.blocks = sorted(path for path in self.kinds if re.search(r"\.\d+$", path))
        self.block = self.pick(self.blocks)
        self.index = int(self.block.rpartition(".")[2])

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def module(self, *kinds, inside=None):
        """Return a random module of the block that runs one of these ops."""
        prefix = f"{self.block}." if inside is None else inside
        return self.pick([path for path, own in self.kinds.items() if path.startswith(prefix) and own & {*kinds}])

    def factor(self, low=0.1, high=1.0):
        """Return a factor that is off by a log-uniform share, in either direction."""
        factor = 1 + float(np.exp(self.random.uniform(np.log(low), np.log(high))))
        return round(factor if self.random.random() < 0.5 else 1 / factor, 3)

    def layer_fault(self, module, edit, detail="", cause="layer", **options):
        return Fault(plants.edit_graph(self.export, self.folder, edit), cause, module, None, detail, options)


def scaled_weight(site):
    module, factor = site.module("MatMul"), site.factor()
    return site.layer_fault(module, plants.scale_weight(module, factor), f"x{factor}")


def noisy_weight(site):
    module, spread = site.module("MatMul"), round(site.random.uniform(0.2, 0.6), 2)

    def edit(model):
        noise = site.random.standard_normal
        plants.rewrite(
            plants.weight_constant(model, module), lambda values: values * (1 + spread * noise(values.shape))
        )

    return site.layer_fault(module, edit, f"spread {spread}")


def coarse_weight(site):
    module = site.module("MatMul")

    def coarsen(values):
        step = np.ptp(values) / 4
        return np.clip(np.round((values - values.min()) / step) * step + values.min(), values.min(), values.max())

    def edit(model):
        plants.rewrite(plants.constants(plants.own_ops(model, module, "MatMul")[-1], 1)[0], coarsen)

    return site.layer_fault(module, edit, "5 levels")


def dead_channels(site):
    module, count = site.module("MatMul"), int(site.random.integers(1, 5))

    def zero(output):
        mask = np.ones(output.get_partial_shape()[-1].get_length(), np.float32)
        mask[site.random.choice(mask.size, count, replace=False)] = 0
        return ops.multiply(output, mask)

    return site.layer_fault(module, plants.behind_output(module, zero), f"{count} zeroed")


def added_bias(site):
    module, bias = site.module("MatMul", "MVN", "ReduceMean"), round(site.random.uniform(0.2, 1), 2)
    return site.layer_fault(module, plants.behind_output(module, lambda x: ops.add(x, np.float32(bias))), f"+{bias}")


def clamped(site):
    module = site.module("MatMul")
    return site.layer_fault(module, plants.behind_output(module, lambda x: ops.clamp(x, -0.5, 0.5)), "to 0.5")


def scaled_norm(site):
    module, factor = site.module("MVN", "ReduceMean"), site.factor(0.02)
    return site.layer_fault(module, plants.behind_output(module, plants.times(factor)), f"x{factor}")


def wrong_epsilon(site):
    module, epsilon = site.module("MVN", "ReduceMean"), float(site.pick([0.1, 0.3, 1.0]))

    def edit(model):
        for op in plants.own_ops(model, module, "ReduceMean"):
            plants.after(op, lambda x: ops.add(x, np.float32(epsilon)))
        for op in plants.own_ops(model, module, "MVN"):
            op.set_attribute("eps", epsilon)

    return site.layer_fault(module, edit, str(epsilon))


def wrong_activation(site):
    module = site.module("Swish", "Gelu")

    def edit(model):
        [op] = plants.own_ops(model, module, "Swish") + plants.own_ops(model, module, "Gelu")
        relu = ops.relu(op.input_value(0), name=op.get_friendly_name())
        plants.after(op, lambda _: relu)

    return site.layer_fault(module, edit, "ReLU")


def scaled_residual(site):
    factor, which = site.factor(0.05), int(site.random.integers(2))

    def edit(model):
        add = plants.own_ops(model, site.block, "Add")[which]
        skip = min(add.inputs(), key=lambda port: port.get_source_output().get_node().get_friendly_name().count("."))
        skip.replace_source_output(plants.times(factor)(skip.get_source_output()).output(0))

    return site.layer_fault(site.block, edit, f"add {which} x{factor}")


def attention_scale(site):
    module, factor = site.module("ScaledDotProductAttention"), site.factor(0.2)

    def edit(model):
        query = plants.own_ops(model, module, "ScaledDotProductAttention")[0].input(0)
        query.replace_source_output(plants.times(factor)(query.get_source_output()).output(0))

    return site.layer_fault(module, edit, f"x{factor}")


def rolled_heads(site):
    module = site.module("ScaledDotProductAttention")

    def edit(model):
        op = plants.own_ops(model, module, "ScaledDotProductAttention")[0]
        order = np.roll(np.arange(op.get_output_partial_shape(0)[1].get_length()), 1)
        plants.after(op, lambda x: ops.gather(x, order, np.int64(1)))

    return site.layer_fault(module, edit)


def rotary_frequency(site):
    module, factor = site.module("Cos", inside=""), site.factor(0.01, 0.3)

    def edit(model):
        plants.after(plants.own_ops(model, module, "MatMul")[0], plants.times(factor))

    return site.layer_fault(module, edit, f"x{factor}")


def scaled_embedding(site):
    module = next(path for path, own in site.kinds.items() if "Gather" in own and re.search("embed_tokens|wte", path))
    factor = site.factor(0.05)
    return site.layer_fault(module, plants.behind_output(module, plants.times(factor)), f"x{factor}")


def scaled_head(site):
    factor = site.factor()
    return site.layer_fault("lm_head", plants.behind_output("lm_head", plants.times(factor)), f"x{factor}")


def decode_only(site):
    module, factor = site.module("MatMul"), site.factor(0.3)
    return site.layer_fault(module, plants.behind_output(module, plants.only_in_decode(factor)), f"x{factor}")


def infinite_output(site):
    module = site.module("MatMul")
    edit = plants.behind_output(module, lambda x: ops.exp(ops.multiply(x, np.float32(1e4))))
    return site.layer_fault(module, edit, "exp", "overflow")


def f16_overflow(site):
    first, second = (f"{site.block}.mlp.{name}" for name in ("up_proj", "down_proj"))
    if first not in site.kinds or plants.weight_constant(site.model, first).get_element_type() != ov.Type.f32:
        raise LookupError("needs f32 up and down projections")
    return site.layer_fault(first, plants.trade_scale(first, second, 2.0**18), "x2^18", "overflow", emulate="f16")


def corrupt_cache(site):
    factor = site.factor(0.1)
    return site.layer_fault(None, plants.corrupt_cache(site.index, factor), f"x{factor}", "state")


def coarse_cache(site):
    options = {"KV_CACHE_PRECISION": "u4"}
    return Fault(site.export, "runtime-setting", None, "KV_CACHE_PRECISION", "u4", options)


def repetition_penalty(site):
    penalty = round(site.random.uniform(1.3, 2), 2)
    folder = plants.edit_json(site.export, site.folder, "generation_config.json", repetition_penalty=penalty)
    return Fault(folder, "generation-config", None, "repetition_penalty", str(penalty))


def wrong_stop_token(site):
    folder = plants.edit_json(site.export, site.folder, "generation_config.json", eos_token_id=site.reply[2])
    return Fault(folder, "generation-config", None, "eos_token_id")


def other_system_turn(site):
    if not (site.export / "chat_template.jinja").is_file():
        raise LookupError("needs a chat template")
    return Fault(plants.with_template(site.export, site.folder, lambda text: "system\nBe brief.\n" + text), "input")


def damaged_detokenizer(site):
    return Fault(plants.with_damaged_detokenizer(site.export, site.folder), "detokenizer")


def _in_every_block(site, module, edit, detail):
    """The first block's module stands for them all."""
    part = module.removeprefix(site.block)

    def edit_all(model):
        for block in site.blocks:
            edit(block + part)(model)

    return site.layer_fault(site.blocks[0] + part, edit_all, f"{detail} in every block")


def every_weight(site):
    factor = site.factor(0.1, 0.5)
    return _in_every_block(site, site.module("MatMul"), lambda one: plants.scale_weight(one, factor), f"x{factor}")


def every_norm(site):
    module, factor = site.module("MVN", "ReduceMean"), site.factor(0.02, 0.3)
    return _in_every_block(site, module, lambda one: plants.behind_output(one, plants.times(factor)), f"x{factor}")


def every_bias(site):
    module, bias = site.module("MatMul"), np.float32(round(site.random.uniform(0.2, 0.6), 2))
    add = partial(plants.behind_output, build=lambda x: ops.add(x, bias))
    return _in_every_block(site, module, add, f"+{bias:.2f}")


def _two(site, kinds, edit):
    """A scaled weight in this block, and another fault in another."""
    other = site.pick([block for block in site.blocks if block != site.block])
    first, second, factors = (
        site.module("MatMul"),
        site.module(*kinds, inside=f"{other}."),
        [site.factor() for _ in "ab"],
    )

    def edit_both(model):
        plants.scale_weight(first, factors[0])(model)
        edit(second, factors[1])(model)

    return replace(site.layer_fault(first, edit_both, f"x{factors[0]}, and {second} x{factors[1]}"), second=second)


def two_weights(site):
    return _two(site, ["MatMul"], plants.scale_weight)


def weight_and_norm(site):
    return _two(site, ["MVN", "ReduceMean"], lambda module, factor: plants.behind_output(module, plants.times(factor)))


KINDS = [
    *(scaled_weight, noisy_weight, coarse_weight, dead_channels, added_bias, clamped, scaled_norm, wrong_epsilon),
    *(wrong_activation, scaled_residual, attention_scale, rolled_heads, rotary_frequency, scaled_embedding),
    *(scaled_head, decode_only, infinite_output, f16_overflow, corrupt_cache, coarse_cache, repetition_penalty),
    *(wrong_stop_token, other_system_turn, damaged_detokenizer),
    *(every_weight, every_norm, every_bias, two_weights, weight_and_norm),
]
