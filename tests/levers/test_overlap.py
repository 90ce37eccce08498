import pytest
import torch
from comfy import conds

from comfyui_dyno.nodes.host import overlap
from support.models import FLUX2, dense_model
from support.profiles import before_each_call

ELSEWHERE = torch.device("meta")


class AnotherPacks(conds.CONDRegular):
    pass


def entries():
    text = torch.ones(1, 4, 8)
    first = {
        "c_crossattn": conds.CONDCrossAttn(text),
        "ref_latents": conds.CONDList([torch.ones(2), torch.ones(3)]),
        "shape": conds.CONDConstant(torch.ones(1)),
        "theirs": AnotherPacks(torch.ones(1)),
    }
    return [{"model_conds": first}, {"model_conds": {"c_crossattn": conds.CONDCrossAttn(text)}}]


def test_only_the_hosts_own_kinds_move_and_what_they_came_from_stays():
    first, second = moved = entries()
    before = first["model_conds"]
    overlap._move_conditioning(moved, ELSEWHERE)
    after = first["model_conds"]
    assert type(after["c_crossattn"]) is conds.CONDCrossAttn and after["c_crossattn"].cond.is_meta
    assert after["c_crossattn"].cond is second["model_conds"]["c_crossattn"].cond
    assert [(len(part), part.is_meta) for part in after["ref_latents"].cond] == [(2, True), (3, True)]
    assert after["shape"] is before["shape"] and after["theirs"] is before["theirs"]
    assert before["c_crossattn"].cond.is_cpu and before["ref_latents"].cond[0].is_cpu


def test_too_much_conditioning_stays_where_it_is(monkeypatch):
    monkeypatch.setattr(overlap, "MOST_BYTES", 140)  # the text alone would fit
    kept = entries()
    overlap._move_conditioning(kept, ELSEWHERE)
    assert all(entry["model_conds"]["c_crossattn"].cond.is_cpu for entry in kept)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [8, 4096])  # the driver copies a small tensor without waiting
def test_python_is_one_call_ahead_of_a_slow_gpu_and_no_more(tokens):
    architecture, model, ends, unfinished = FLUX2.changed(FLUX2.latents, (1, tokens, 256)), dense_model(), [], []
    expected = architecture.sample(model, steps=5, cfg=2.0)

    def slow_call(_):
        unfinished.append(sum(not end.query() for end in ends))
        torch.cuda._sleep(1_000_000_000)
        ends.append(torch.cuda.current_stream().record_event())

    model = before_each_call(model, slow_call)
    overlap.overlap_steps(model)
    assert torch.equal(architecture.sample(model, steps=5, cfg=2.0), expected)
    assert max(unfinished) == 1
