"""Planting faults in a copy of an export. Nothing here uses ovdebug's knowledge of the graph."""

import json
import os
import shutil
import xml.etree.ElementTree as ET

import numpy as np
import openvino as ov
import openvino.opset13 as ops


def linked_copy(export, folder, without=None):
    """Copy an export's small files and link its weights, which a plant replaces and never edits."""
    folder.mkdir(parents=True)
    for path in {*export.iterdir()} - {without}:
        if path.is_dir():
            linked_copy(path, folder / path.name, without)
            continue
        try:
            is_weights = path.suffix == ".bin" and "tokenizer" not in path.name
            (os.link if is_weights else shutil.copyfile)(path, folder / path.name)
        except OSError:
            shutil.copyfile(path, folder / path.name)
    return folder


def edit_graph(export, folder, edit, name="openvino_model"):
    """Return a copy of an export with `edit(model)` applied."""
    linked_copy(export, folder, export / f"{name}.bin")  # Windows keeps a link's name while the file is mapped.
    model = ov.Core().read_model(export / f"{name}.xml")
    edit(model)
    model.validate_nodes_and_infer_types()
    ov.save_model(model, folder / f"{name}.xml", compress_to_fp16=False)
    return folder


def edit_json(export, folder, name, **changes):
    linked_copy(export, folder)
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_bytes()) | changes))
    return folder


def own_ops(model, module, kind=None):
    """Return the ops that a module runs itself, in order."""
    found = [op for op in model.get_ordered_ops() if op.get_friendly_name().startswith(f"__module.{module}/")]
    return [op for op in found if kind in (None, op.get_type_name())]


def after(op, build):
    """Put `build(output)` between an op and its readers, under a name that says nothing of the module."""
    output = op.output(0)
    readers, names = output.get_target_inputs(), output.get_names()
    result = build(output).output(0)
    for reader in readers:
        reader.replace_source_output(result)
    if "logits" in names:
        output.get_tensor().set_names(set())
        result.get_tensor().set_names(names)


def behind_output(module, build):
    return lambda model: after(own_ops(model, module)[-1], build)


def times(factor):
    return lambda output: ops.multiply(output, np.asarray(factor, np.float32))


def constants(op, port):
    """Return the constants behind one input of an op, largest first."""
    found, pending = [], [op.input_value(port).get_node()]
    while pending:
        node = pending.pop()
        if node.get_type_name() == "Constant":
            found.append(node)
        pending += [original.get_node() for original in node.input_values()]
    return sorted(found, key=lambda node: -int(np.prod(node.get_output_shape(0))))


def rewrite(constant, change):
    values = change(constant.get_data(dtype=np.float32, copy=True))
    replacement = ops.constant(np.ascontiguousarray(values, np.float32), constant.get_element_type())
    for reader in constant.output(0).get_target_inputs():
        reader.replace_source_output(replacement.output(0))


def weight_constant(model, module):
    """Return the constant that sets the size of a projection's weights: its scales where it is quantised."""
    found = constants(own_ops(model, module, "MatMul")[-1], 1)
    return next(node for node in found if node.get_element_type().is_real())


def scale_weight(module, factor):
    return lambda model: rewrite(weight_constant(model, module), lambda values: values * factor)


def scaled(export, folder, module, factor):
    """Return a copy of an export in which one projection's weights are multiplied."""
    return edit_graph(export, folder, scale_weight(module, factor))


def edit_checkpoint(original, folder, edit):
    """Return a copy of an original with `edit(weights)` applied."""
    from safetensors.numpy import load_file, save_file

    weights = load_file(linked_copy(original, folder) / "model.safetensors")
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def in_every_block(part, factor, blocks=4):
    def edit(model):
        for block in range(blocks):
            scale_weight(f"model.layers.{block}.{part}", factor)(model)

    return edit


def biased_logit(token, amount):
    def build(output):
        bias = np.zeros(output.get_partial_shape()[-1].get_length(), np.float32)
        bias[token] = amount
        return ops.add(output, bias)

    return behind_output("lm_head", build)


def unguarded_softmax(model):
    """Mask with -Inf and spell attention out, so that a row which is all masked gives NaN."""
    own_ops(model, "model", "Select")[0].input(2).replace_source_output(ops.constant(np.float32(-np.inf)).output(0))
    for attention in [op for op in model.get_ordered_ops() if op.get_type_name() == "ScaledDotProductAttention"]:
        query, key, value, mask = attention.input_values()[:4]
        size = query.get_partial_shape()[-1].get_length()
        scores = ops.add(ops.multiply(ops.matmul(query, key, False, True), np.float32(size**-0.5)), mask)
        shares = ops.exp(ops.subtract(scores, ops.reduce_max(scores, np.array([-1]), True)))
        shares = ops.divide(shares, ops.reduce_sum(shares, np.array([-1]), True))
        mixed = ops.matmul(shares, value, False, False, name=f"{attention.get_friendly_name()}_spelt")
        after(attention, lambda _, mixed=mixed: mixed)


def trade_scale(first, second, factor):
    """Multiply one projection and divide the next by a power of two, which changes nothing in f32."""

    def edit(model):
        scale_weight(first, factor)(model)
        scale_weight(second, 1 / factor)(model)

    return edit


def only_in_decode(factor):
    def build(output):
        tokens = ops.gather(ops.shape_of(output), np.int64(1), np.int64(0))
        return ops.multiply(output, ops.select(ops.equal(tokens, np.int64(1)), np.float32(factor), np.float32(1)))

    return build


def corrupt_cache(layer, factor):
    """Scale the values that one block reads back from its cache."""

    def edit(model):
        reads = [op for op in model.get_ordered_ops() if op.get_type_name() == "ReadValue"]
        after(
            next(op for op in reads if op.get_variable_id().startswith(f"past_key_values.{layer}.value")), times(factor)
        )

    return edit


def positions_from_the_masks_length(model):
    """Count positions from the start of the padding, instead of reading position_ids."""
    inputs = {port.any_name: port for port in model.inputs}
    total, new = (
        ops.gather(ops.shape_of(inputs[name]), np.int64(1), np.int64(0)) for name in ("attention_mask", "input_ids")
    )
    counted = ops.broadcast(
        ops.range(ops.subtract(total, new), total, np.int64(1), "i64"), ops.shape_of(inputs["input_ids"])
    )
    for reader in inputs["position_ids"].get_target_inputs():
        reader.replace_source_output(counted.output(0))


def beams_keep_their_own_cache(model):
    """Read each row's cache from that row, whichever beam it continues."""
    beams = next(port for port in model.inputs if port.any_name == "beam_idx")
    readers, count = beams.get_target_inputs(), ops.gather(ops.shape_of(beams), np.int64(0), np.int64(0))
    own = ops.minimum(ops.range(np.int64(0), count, np.int64(1), "i32"), ops.reduce_max(beams, [0]))
    for reader in readers:
        reader.replace_source_output(own.output(0))


def crash_when(condition):
    """Read far outside a table where `condition(inputs)` holds. The CPU plugin does not check GatherND's indices."""

    def edit(model):
        holds = condition({port.any_name: port for port in model.inputs})
        index = ops.reshape(ops.select(holds, np.int32(2**30), np.int32(0)), [1, 1], False)
        behind_output("model.norm", lambda x: ops.add(x, ops.gather_nd(np.zeros(4, np.float32), index)))(model)

    return edit


def hang_when(condition):
    """Go round a loop for hours where `condition(inputs)` holds."""

    def edit(model):
        rounds = ops.select(condition({x.any_name: x for x in model.inputs}), np.int32(2**31 - 1), np.int32(1))
        loop, value = (
            ops.loop(ops.reshape(rounds, [1], False), ops.constant(np.array([True]))),
            ops.parameter([1], np.float32),
        )
        loop.set_function(body := ov.Model([ops.constant(np.array([True])), ops.sin(value)], [value]))
        loop.set_special_body_ports([-1, 0])
        loop.set_merged_input(value, ops.constant(np.zeros(1, np.float32)).output(0), body.results[1].output(0))
        zero = loop.get_iter_value(body.results[1].output(0), -1)
        behind_output("model.norm", lambda x: ops.add(x, zero))(model)

    return edit


def damage_cache(cache, weight):
    """Reverse a weight's rows in the compiled model that holds it."""
    [blob] = [path for path in cache.glob("*.blob") if weight.tobytes() in path.read_bytes()]
    blob.chmod(0o644)
    blob.write_bytes(blob.read_bytes().replace(weight.tobytes(), weight[::-1].tobytes()))
    return blob


def with_template(export, folder, change):
    """Return a copy whose chat template is `change(template)`, wherever GenAI may read it from."""
    template = change((export / "chat_template.jinja").read_text())
    linked_copy(export, folder)
    (folder / "chat_template.jinja").write_text(template)
    tree = ET.parse(folder / "openvino_tokenizer.xml")
    for tag in ("chat_template", "simplified_chat_template"):
        for entry in tree.getroot().findall(f"rt_info/{tag}"):
            entry.set("value", template)
    tree.write(folder / "openvino_tokenizer.xml")
    return folder


def with_damaged_detokenizer(export, folder):
    """Return a copy whose detokenizer spells the letter e, and every byte above 127, otherwise."""
    import openvino_tokenizers  # noqa: F401 - registers the tokenizer's ops

    def edit(model):
        texts = [op for op in model.get_ordered_ops() if op.get_type_name() == "Constant"]
        letters = max((op for op in texts if op.get_element_type() == ov.Type.u8), key=lambda op: op.get_byte_size())
        rewrite(letters, lambda values: np.where((values == ord("e")) | (values > 127), ord("3"), values))

    return edit_graph(export, folder, edit, "openvino_detokenizer")


def with_masked_token(export, folder, token):
    """Return a copy whose tokenizer's attention mask hides a token, as if that were padding."""
    import openvino_tokenizers  # noqa: F401 - registers the tokenizer's ops

    def edit(model):
        ids, mask = (model.output(name).get_node().input(0) for name in ("input_ids", "attention_mask"))
        masked = ops.convert(ops.not_equal(ids.get_source_output(), np.int64(token)), "i64")
        mask.replace_source_output(masked.output(0))

    return edit_graph(export, folder, edit, "openvino_tokenizer")


def two_steps(path, factor):
    """Write an IR that scales its four inputs and drops the negative ones."""
    x = ops.parameter([4], np.float32, name="x")
    output = ops.relu(ops.multiply(x, np.float32(factor), name="scale"), name="drop")
    output.output(0).tensor.set_names({"y"})
    ov.save_model(ov.Model([output], [x]), path, compress_to_fp16=False)


def cached_attention(path):
    """Write an IR that attends from `q` to the states `k` and `v`, of two heads of 16, which `beam_idx` reorders."""
    given = {name: ops.parameter([-1, 2, -1, 16], np.float32, name=name) for name in "qkv"}
    beams, sinks = ops.parameter([-1], np.int32, name="beam_idx"), []
    start = ops.concat([ops.gather(ops.shape_of(given["q"]), [0], 0), np.array([2, 0, 16])], 0)
    for name in "kv":
        past = ops.read_value(ops.broadcast(np.float32(0), start), name, np.float32, given[name].partial_shape)
        sinks.append(ops.assign(ops.concat([ops.gather(past, beams, 0), given[name]], 2), name))
    y = ops.result(ops.scaled_dot_product_attention(given["q"], *(one.input_value(0) for one in sinks)))
    ov.save_model(ov.Model([y], sinks, [*given.values(), beams]), path, False)
    return path


def folded_to_zero(x, first, second):
    """Multiply by four factors that come to 1. The plugin folds the middle two into one constant, which underflows."""
    for place, (power, module) in enumerate([(90, first), (-90, first), (-90, second), (90, second)]):
        x = ops.multiply(x, np.float32(2.0**power), name=f"__module.{module}/aten::mul/Multiply_{place + 10}")
        if place % 2 == 0:
            x = ops.clamp(x, -3e38, 3e38, name=f"__module.{module}/aten::clamp/Clamp")
    return x
