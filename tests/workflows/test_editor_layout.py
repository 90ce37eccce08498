import random

import pytest

from comfyui_dyno.workflows.editor_layout import Layout, size_of
from support.editor_workflows import overlap


@pytest.mark.parametrize("seed", range(20))
def test_new_nodes_keep_clear_of_nodes_groups_a_subgraphs_sockets_and_each_other(seed):
    dice = random.Random(seed)

    def box(most):
        return [dice.uniform(-1500, 1500), dice.uniform(-1500, 1500), dice.uniform(50, most), dice.uniform(50, most)]

    nodes, frames = [box(600) for _ in range(40)], [box(dice.choice([900, 9000])) for _ in range(5)]
    graph = {"nodes": [{"pos": each[:2], "size": each[2:]} for each in nodes], "inputNode": {"bounding": frames[0]}}
    layout = Layout(graph | {"groups": [{"bounding": frame} for frame in frames[1:]]})
    taken = [*frames, *([x, y - 30, width, height + 30] for x, y, width, height in nodes)]
    for kind in ("DynoSpeedUp", "DynoFastVAE", "DynoSpeedUp"):
        x, y = layout.take(size := size_of(kind), graph["nodes"][0])
        taken.append([x, y - 30, size[0], size[1] + 30])
        assert not any(overlap(taken[-1], other) for other in taken[:-1])
