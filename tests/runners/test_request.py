"""A request that ovdebug runs gives what a new one gives."""

import numpy as np

import ovdebug as od
from ovdebug.graph.ir import Graph
from ovdebug.runners.decoder import Decoder
from tests import models


def test_whispers_decoder_reads_its_new_input_after_a_reset():
    """In bf16, the CPU plugin would go on with the input that was there before."""
    xml = od.export(models.WHISPER) / "openvino_decoder_model.xml"
    sounds = np.random.default_rng(0).normal(size=(2, 1, 1500, 384)).astype(np.float32)

    def logits(decoder, sound):
        decoder.truncate(0)
        for ids in ([50258, 50259, 50359], [440]):
            last = decoder.forward(decoder.feed(ids) | {"encoder_hidden_states": sound})
        return last

    used, new = (Decoder(Graph.read(xml), [], "CPU", {}) for _ in range(2))
    first, second = (logits(used, sound) for sound in sounds)
    assert not np.allclose(first, second, atol=0.01)
    np.testing.assert_allclose(second, logits(new, sounds[1]), atol=1e-4)
