from collections import deque

from comfyui_dyno.command.schedule import Schedule, Server, Variant


def test_a_server_takes_a_variant_of_its_own_and_then_helps_one_of_its_own_kind():
    servers = [Server(None, {}, gpu) for gpu in ("H100", "4090", "4090", "A100")]
    schedule = Schedule([Variant(name, {}, deque(range(3))) for name in "ab"], servers.copy())
    assert [getattr(schedule.take(server), "name", None) for server in servers] == ["a", "b", "b", None]
    schedule.servers.remove(servers[0])
    schedule.variants[0].working.clear()
    assert schedule.take(servers[3]).name == "a"
