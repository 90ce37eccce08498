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


def test_a_variant_is_judged_only_by_runs_on_a_server_that_ran_the_first():
    whole = json.loads((host.ROOT / "tests/released/files/report.json").read_bytes())

    def runs(variant, machine, ms):
        own = {"variant": variant, "label": variant, "machine": machine}
        timing = {
            "timing": whole["runs"][-1]["timing"] | {"end_to_end_ms": ms},
            "sampler_node": {"id": "3", "title": ""},
        }
        return [whole["runs"][-1] | own | timing | {"prompt_id": f"{own}{i}"} for i in range(3)]

    whole["runs"] = runs("a", "one", 100) + runs("b", "two", 50) + runs("c", "one", 200) + runs("c", "two", 10)
    _, _, b, c = sweep_table.as_text(whole, "abc").splitlines()
    assert b.endswith("on another server") and " two " in b and c.endswith("whole prompt +100.0%, slower")
