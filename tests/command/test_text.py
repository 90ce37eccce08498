import copy
import json

import host

from comfyui_dyno.command import sweep_table, text


def places(value, path=()):
    if isinstance(value, float):
        yield path
    elif isinstance(value, (dict, list)):
        for key in value if isinstance(value, dict) else range(min(2, len(value))):
            yield from places(value[key], (*path, key))


def test_any_figure_may_have_been_nan():
    whole, compared, bench = (
        json.loads((host.ROOT / f"tests/released/files/{name}.json").read_bytes())
        for name in ("report", "comparison", "layer-bench")
    )
    whole["runs"] = whole["runs"][-1:]
    whole["results"] = [{"label": "c", "comparison": compared["comparison"]}]
    whole["results"] += [{"label": "b", "layer_bench": bench["layer_bench"]}]
    figures = [path for path in places(whole) if path[2:3] != ("steps",)]  # a clock gives no NaN
    assert len(figures) > 50
    for *parents, last in figures:
        holder = report = copy.deepcopy(whole)
        for key in parents:
            holder = holder[key]
        holder[last] = None
        assert "None" not in text.summary(report) + sweep_table.as_text(report, [""])
