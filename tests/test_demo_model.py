import demo_pictures
import numpy as np
import pytest
import torch

from comfyui_dyno.nodes.demo import nodes, space
from comfyui_dyno.nodes.measuring.sampling_setup import Setup, decode
from comfyui_dyno.profiling.quality import psnr


@pytest.fixture(scope="module")
def drawn():
    """Pictures from the training script's pen, by prompt."""

    def draw(prompt):
        return np.stack([demo_pictures.draw(prompt, seed, space.SIZE) for seed in range(60)]) / 255

    return {prompt: torch.from_numpy(draw(prompt)).float() for prompt in space.PROMPTS}


@pytest.mark.parametrize("prompt", space.PROMPTS)
def test_each_picture_is_nearest_to_a_drawing_of_its_prompt(drawn, prompt):
    model, positive, _, latent, vae = nodes.DynoDemoModel.execute(prompt).result
    picture = decode(vae, Setup(positive, latent, steps=6).sample(model))
    assert min(drawn, key=lambda name: (drawn[name] - picture).abs().mean((1, 2, 3)).min()) == prompt
    assert model.cached_patcher_init and nodes.WEIGHTS.stat().st_size <= 12e6


def test_the_patch_transform_keeps_a_picture(drawn):
    assert psnr(space.decode(space.encode(drawn["house"])), drawn["house"]) > 30
