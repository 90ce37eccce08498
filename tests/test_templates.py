import pytest
import templates
from zoo import ZOO


def test_every_template_has_a_tiny_network_or_one_that_the_host_lacks():
    networks = templates.networks_by_template()
    assert len(networks) == 241
    assert networks["flux_depth_lora_example"] == ["flux", "lotus"]  # the second is inside a subgraph
    assert networks["utility_void_video_inpainting"] == ["void"]  # and a detector, which no sampler runs
    assert all(networks.values())
    assert {key for keys in networks.values() for key in keys} - ZOO.keys() == templates.NOT_IN_THIS_HOST.keys()


def test_an_unknown_model_file_is_an_error():
    with pytest.raises(LookupError, match="novel.safetensors"):
        templates.network_of("novel.safetensors")
