"""The module paths of an IR, its weights, and inserting taps and cuts.

An in-line tap is a Python `ov.Op` on a value's edge. It assigns in mid-inference, also inside GenAI's pipelines, but
only on the CPU. A cut is a new Result, with `Select(flag, new Parameter, value)` for the value's readers. It works on
any device, in a request of ours, and assigns by setting the flag and running the step again.

Both go on module boundaries, where they left SmolLM2's int4 logits bit-identical. A tap inside attention, such as
`kv.**` in a pipeline, can undo a fusion; `verify=True` measures that.

GenAI reads models from files, so a tapped pipeline is built from a scratch folder with an edited XML and hard links to
the weights. GenAI computes only the last token's logits when they lead straight back to the head, which a tap prevents.
So the edited XML slices the head's input itself: the logits of 2,048 tokens of Llama 3 would take 1 GB a copy. Under
paged attention, the model also declares the scheduler's own inputs, whose lengths and cache blocks tell the sequences
apart. A cache of a fixed size can take a prompt in parts that need no logits, so there the head is left whole.
"""

from ovdebug import telemetry

telemetry.opt_out()
