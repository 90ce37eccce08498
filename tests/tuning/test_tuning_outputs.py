import math
from fractions import Fraction

import pytest
import torch
from comfy.nested_tensor import NestedTensor
from comfy_api.latest import InputImpl, Types

from comfyui_dyno.nodes.measuring.tuning import references
from comfyui_dyno.nodes.measuring.tuning.previews import previews_of
from comfyui_dyno.nodes.measuring.tuning.signals import signals_of, worst_psnr

GREY = torch.full((3, 8, 8, 3), 100.5 / 255)
RAMP = torch.linspace(-1, 1, 800).expand(1, 2, -1)


def apart(value, original):
    pairs = zip(signals_of(value), signals_of(original), strict=True)
    return [worst_psnr(ours, theirs.values) for ours, theirs in pairs]


def video(frames, waveform):
    sound = {"waveform": waveform, "sample_rate": 8000}
    return InputImpl.VideoFromComponents(Types.VideoComponents(images=frames, audio=sound, frame_rate=Fraction(8)))


def test_a_video_is_judged_by_its_worst_frame_and_by_its_sound():
    frames = GREY.clone()
    frames[1] -= 5 / 255
    assert apart(video(frames, RAMP + 0.02), video(GREY, RAMP)) == pytest.approx([20 * math.log10(255 / 5), 40], 1e-4)
    kinds = [next(iter(preview)) for preview in previews_of(list(signals_of(video(frames, RAMP))))]
    assert kinds == ["picture"] * 3 + ["sound"]


def test_each_stream_of_a_latent_is_judged_by_its_own_range():
    ours, theirs = ({"samples": NestedTensor([10 * RAMP, RAMP + off])} for off in (0.2, 0))
    assert apart(ours, theirs) == pytest.approx([math.inf, 20], 1e-4)


@pytest.mark.parametrize(("value", "fault"), [(GREY * math.nan, "NaN"), (GREY[:2], "shape"), ("text", "A str cannot")])
def test_what_cannot_be_compared_is_no_match(value, fault):
    with pytest.raises(ValueError, match=fault):
        apart(value, GREY)


def test_a_reference_cannot_name_another_place():
    with pytest.raises(ValueError, match="for dyno tune"):
        references.path_of(f"../{'0' * 32}-1")
