import pytest

from ovdebug.models import hub


@pytest.mark.parametrize(
    ("config", "size"),
    [({"hidden_size": 576, "intermediate_size": 1536}, 64), ({"n_embd": 768}, 128), ({"hidden_size": 50}, -1)],
)
def test_the_int4_group_divides_every_width(config, size):
    assert hub.group_size(config) == size
