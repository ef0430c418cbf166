import math

import numpy as np
import openvino as ov
import openvino_genai as genai
from hypothesis import given
from hypothesis import strategies as st

from ovdebug.experiments.data import Native
from ovdebug.experiments.describing import Describer
from ovdebug.experiments.documents import digest, read_document, write_document
from ovdebug.experiments.reviving import Reviver
from ovdebug.experiments.worker import ours
from tests.scripts import scheduler

keys = st.sampled_from(["$", "a", "name", "é"]) | st.integers(0, 3)
leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.sets(st.integers())
values = st.recursive(
    leaves | st.lists(st.floats(allow_nan=False), min_size=40),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner)
        | st.dictionaries(keys, inner)
        | st.builds(Native, st.text(), st.fixed_dictionaries({"x": inner}))
    ),
    max_leaves=8,
)


@given(values)
def test_plain_data_comes_back_as_it_was(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "document.json"
    write_document(path, value)
    assert read_document(path, ours) == value


def test_arrays_and_nan_come_back_and_tell_values_apart(tmp_path):
    array = np.arange(6, dtype=np.int32).reshape(2, 3)
    write_document(tmp_path / "d.json", [array.T, math.nan])
    back, nan = read_document(tmp_path / "d.json", ours)
    np.testing.assert_array_equal(back, array.T, strict=True)
    assert math.isnan(nan)
    assert len({digest(one) for one in (array, array.reshape(3, 2), array.astype(np.uint32), array + 1)}) == 4


def test_genais_configs_are_made_again_alike():
    policy = genai.CacheEvictionConfig(32, 64, 160, genai.AggregationMode.SUM, kvcrush_config=genai.KVCrushConfig(2))
    config = scheduler(use_cache_eviction=True, cache_eviction_config=policy, cache_size=2)
    assert Reviver()(Describer()(config)).to_string() == config.to_string() != genai.SchedulerConfig().to_string()
    parts = genai.StructuredOutputConfig
    tag = parts.TriggeredTags(["<"], [parts.Tag("<a>", parts.JSONSchema("{}"), "</a>")], at_least_one=True)
    assert repr(Reviver()(Describer()(parts(structural_tags_config=tag))).structural_tags_config) == repr(tag)


def test_openvinos_own_values_become_text_that_it_takes():
    given = {
        ov.properties.hint.performance_mode: ov.properties.hint.PerformanceMode.THROUGHPUT,
        ov.properties.hint.inference_precision: ov.Type.f32,
        ov.properties.streams.num: ov.properties.streams.Num(2),
        ov.properties.log.level: ov.properties.log.Level.ERR,
    }
    ours, theirs = ov.Core(), ov.Core()
    ours.set_property("CPU", Describer()(given))
    theirs.set_property("CPU", given)
    assert [str(ours.get_property("CPU", key)) for key in given] == [
        str(theirs.get_property("CPU", key)) for key in given
    ]
