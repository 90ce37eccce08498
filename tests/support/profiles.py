import functools
import json
import time

import jsonschema
from comfy.patcher_extension import WrappersMP

from comfyui_dyno.nodes.measuring.profiler.nodes import DynoProfiler
from comfyui_dyno.profiling.report import SCHEMA_FILE


@functools.cache
def _validator():
    schema = json.loads(SCHEMA_FILE.read_text())
    kind = jsonschema.validators.validator_for(schema)
    kind.check_schema(schema)
    return kind(schema)


def strict(text):
    """Parses a report as a strict reader would, and holds it to the published schema."""

    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    report = json.loads(text, parse_constant=refuse)
    _validator().validate(report)
    return report


def lever(node, model, **inputs):
    return node.execute(model, **inputs).result[0]


def profiler(model, **inputs):
    """The profiled model, and a function that reads the runs from its file."""
    model, recording = DynoProfiler.execute(model, **inputs).result
    return model, lambda: strict(recording.path.read_text())["runs"]


def profile(architecture, model, kernels=False, **sampling):
    model, runs = profiler(model, kernels=kernels)
    return architecture.sample(model, **sampling), runs()[-1]


def findings(run):
    return {finding["id"]: finding for finding in run["findings"]}


def before_each_call(model, action):
    """`action` is given the number of the call."""
    model, calls = model.clone(), iter(range(10**9))

    def wrapper(executor, *args, **kwargs):
        action(next(calls))
        return executor(*args, **kwargs)

    model.add_wrapper(WrappersMP.DIFFUSION_MODEL, wrapper)
    return model


def delayed(model, ms):
    return before_each_call(model, lambda call: time.sleep((ms(call) if callable(ms) else ms) / 1e3))
