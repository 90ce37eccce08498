"""Times every node of a prompt that holds a Profiler or the command's marker, and says when that prompt ends.

The host has no hook for this. Its progress handlers come nearest, but it discards them as each prompt
starts, just after it has told the cache providers. So a provider that caches nothing adds the handler back.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any

import comfy.model_management
import nodes as host_nodes
import server
from comfy_api.latest import Caching
from comfy_execution import cache_provider, progress

from ....profiling.compile_watch import CompileWatch
from ....profiling.memory import Peak
from ....profiling.prompt_marker import MARKER
from ....profiling.recorder import timestamp
from ....profiling.timers import synchronise
from ....workflows.graph import PROFILER, Graph, title_of
from ....workflows.record import recorded_inputs
from ....workflows.trial import TRIAL
from ...host.old_reports import remove_old_reports
from ...kernels import selfcheck
from .prompt_report import save_unsampled

_MODELS = {"MODEL", "CLIP", "VAE", "CLIP_VISION", "CONTROL_NET"}


def _kind(node: dict[str, Any]) -> str:
    name = node["class_type"]
    gives = set(map(str, getattr(host_nodes.NODE_CLASS_MAPPINGS.get(name), "RETURN_TYPES", ())))
    takes = node.get("inputs", {}).keys()
    if gives & _MODELS and ("Load" in name or not takes & {"model", "clip", "vae"}):
        return "loading"
    if "CONDITIONING" in gives and "clip" in takes:
        return "text_encoding"
    if gives & {"IMAGE", "AUDIO"} and "vae" in takes:
        return "vae_decode"
    return "sampling" if "LATENT" in gives and takes & {"model", "guider"} else "other"


def _declared(kind: str) -> dict[str, Any]:
    try:
        return {"input": host_nodes.NODE_CLASS_MAPPINGS[kind].INPUT_TYPES()}
    except Exception:  # another pack's code. Its choices are then recorded as text is
        return {}


def _outputs_of(prompt_id: str) -> set[str] | None:
    """The nodes at which the host will end this prompt. None where a script runs it, without a queue."""
    queue = getattr(getattr(server.PromptServer, "instance", None), "prompt_queue", None)
    running = list(getattr(queue, "currently_running", {}).values())
    return next((set(item[4]) for item in running if item[1] == prompt_id), None)


class NodeClock(progress.ProgressHandler):
    current: NodeClock | None = None

    def __init__(self, prompt_id: str, graph: Any, started: float) -> None:
        super().__init__("dyno")
        self.prompt_id, self.graph, self.started = prompt_id, graph, started
        self.times: dict[str, float] = {}
        self.finished: set[str] = set()
        self.running: tuple[str, float] | None = None
        self.not_the_users_ms = 0.0
        self.on_end: list[Callable[[], None]] = []
        self.started_at, self.device = timestamp(), comfy.model_management.get_torch_device()
        self.peak, self.while_running = Peak(self.device), contextlib.ExitStack()
        self.while_running.enter_context(self.peak.watching())
        self.sampled = False
        self.total_ms: float | None = None  # once it has ended, so that writing one report is not in the next
        self._outputs, self._queued = _outputs_of(prompt_id), graph.all_node_ids()
        self._compiles, self._checks_before = CompileWatch(), selfcheck.checks_made

    def _lap(self) -> float:
        """Lazy and expanding nodes start twice, so a node's time is the sum of its stretches."""
        with contextlib.suppress(RuntimeError):  # a device fault is the host's to report
            synchronise(self.device)
            self.peak.sample()
        now = time.perf_counter() * 1e3
        if self.running is not None:
            self.times[self.running[0]] += now - self.running[1]
            self.running = None
        return now

    def start_handler(self, node_id: str, *_: Any, **__: Any) -> None:
        self.times.setdefault(node_id, 0.0)
        self.running = node_id, self._lap()

    def finish_handler(self, node_id: str, *_: Any, **__: Any) -> None:
        self._lap()
        self.finished.add(node_id)
        # A client fetches the report on `execution_success`, which the host sends before it tells us of the end.
        if self._outputs and self._outputs <= self.finished and not self._has_made_outputs_to_come():
            self.end()

    def _has_made_outputs_to_come(self) -> bool:
        """A node can add others to the prompt while it runs."""
        kinds = (self.graph.get_node(n)["class_type"] for n in self.graph.all_node_ids() - self._queued - self.finished)
        return any(getattr(host_nodes.NODE_CLASS_MAPPINGS.get(kind), "OUTPUT_NODE", False) for kind in kinds)

    def end(self) -> None:
        self.while_running.close()
        self.total_ms, waiting, self.on_end = self.elapsed_ms(), self.on_end, []
        for finish in waiting:
            try:
                finish()
            except Exception:
                logging.exception("Dyno could not finish a report")

    def preparation(self) -> dict[str, int]:
        """What this prompt has done so far that a later one will not have to."""
        return {"compiled": self._compiles.result()["graphs"], "checked": selfcheck.checks_made - self._checks_before}

    def leave_out(self, ms: float) -> None:
        """Time that a kernel capture took from the running node."""
        self.not_the_users_ms += ms
        if self.running is not None:
            self.times[self.running[0]] -= ms

    def elapsed_ms(self) -> float:
        if self.total_ms is not None:
            return self.total_ms
        running = self.running
        now = self._lap()
        self.running = running and (running[0], now)
        return now - self.started - self.not_the_users_ms

    def title(self, node_id: str) -> str:
        node = self.graph.get_node(node_id)
        return str(title_of(node) or node["class_type"])[:200]

    def all_finished(self) -> bool:
        return self.times.keys() <= self.finished

    def rows(self) -> list[dict[str, Any]]:
        """Nodes in the order in which they ran, then those whose results came from the cache."""
        wanted = [*self.times, *sorted(self.finished - self.times.keys())]
        seen = set(wanted)
        for node_id in filter(self.finished.__contains__, wanted):
            inputs = self.graph.get_node(node_id).get("inputs", {})
            links = [value[0] for value in inputs.values() if isinstance(value, list) and value]
            for source in (s for s in links if isinstance(s, str) and s not in seen and self.graph.has_node(s)):
                seen.add(source)
                wanted.append(source)
        prompt = {node_id: {"inputs": {}} | self.graph.get_node(node_id) for node_id in wanted}
        graph = Graph(prompt, {kind: _declared(kind) for kind in {node["class_type"] for node in prompt.values()}})
        statuses = {node_id: "ran" if node_id in self.finished else "unfinished" for node_id in self.times}
        return [
            {
                "id": node_id,
                "type": node["class_type"],
                "title": self.title(node_id),
                "kind": _kind(node),
                "status": statuses.get(node_id, "cached"),
                "ms": self.times.get(node_id),
                "inputs": recorded_inputs(graph, node_id),
            }
            for node_id, node in prompt.items()
        ]


class PromptEvents(Caching.CacheProvider):
    _since = 0.0  # when the last prompt began

    async def on_lookup(self, context: Any) -> None:
        return None

    async def on_store(self, context: Any, value: Any) -> None:
        return None

    def should_cache(self, context: Any, value: Any = None) -> bool:
        return False

    def on_prompt_start(self, prompt_id: str) -> None:
        self._since = time.time()
        asyncio.get_running_loop().call_soon(self._attach, prompt_id, time.perf_counter() * 1e3)
        # While there is a provider, the host hashes each node's whole ancestry twice, which in a large workflow takes
        # seconds. So this one leaves until the prompt's own task has ended.
        if (task := asyncio.current_task()) and getattr(task.get_coro(), "__name__", "") == "execute_async":
            cache_provider.unregister_cache_provider(self)
            task.add_done_callback(lambda _: self._return_after(prompt_id))

    def _return_after(self, prompt_id: str) -> None:
        cache_provider.register_cache_provider(self)
        self.on_prompt_end(prompt_id)

    def _attach(self, prompt_id: str, started: float) -> None:
        graph = progress.get_progress_state().dynprompt
        nodes = [graph.get_node(node_id) for node_id in graph.all_node_ids()]
        marked = any(MARKER in node.get("inputs", ()) for node in nodes)
        if marked or any(node.get("class_type") in (PROFILER, TRIAL) for node in nodes):
            NodeClock.current = clock = NodeClock(prompt_id, graph, started)
            progress.add_progress_handler(clock)
            if marked:
                clock.on_end.append(lambda: None if clock.sampled else save_unsampled(clock))

    def on_prompt_end(self, prompt_id: str) -> None:
        clock, NodeClock.current = NodeClock.current, None
        if clock is not None:
            clock.end()
        remove_old_reports(before=self._since)
