"""The checks for missing parts refuse no network that is whole."""

import pytest
import torch
from zoo import ZOO

from comfyui_dyno.nodes.formats.errors import BadFile
from comfyui_dyno.nodes.loading import identify


def whole_file(architecture):
    """What the stock network saves, at no cost in memory."""
    device = torch.device("cpu" if architecture.kind == "ACEStep15" else "meta")
    network = architecture.config().get_model(architecture.beside(), "", device=device).diffusion_model
    return {name: tensor.to("meta") for name, tensor in network.state_dict().items()} | architecture.beside()


def test_no_network_of_a_template_is_refused():
    for name, architecture in ZOO.items():
        assert (name, identify.conform(architecture.config(), whole_file(architecture))) == (name, [])


def test_ltx_2_may_leave_its_connectors_to_the_text_encoder_but_not_half_of_one():
    architecture = next(architecture for architecture in ZOO.values() if architecture.kind == "LTXAV")
    whole = whole_file(architecture)
    tensors = {name: tensor for name, tensor in whole.items() if "_embeddings_connector." not in name}
    assert [finding.id for finding in identify.conform(architecture.config(), tensors)] == ["missing_tensors"]
    del whole["video_embeddings_connector.learnable_registers"]
    with pytest.raises(BadFile, match="lacks video_embeddings_connector.learnable_registers"):
        identify.conform(architecture.config(), whole)
