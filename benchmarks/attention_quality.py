"""The error budget on trained attention: facebook/dinov2-small, on scikit-image's photographs.

python benchmarks/attention_quality.py [--side TOKENS] [--pictures N] [--choices]

Without a GPU the reference runs, which rounds as the kernels do.
"""

from __future__ import annotations

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import paths  # noqa: F401

import host  # isort: skip
import torch
from torch import Tensor

GPU = torch.cuda.is_available()
host.enter([] if GPU else ["--cpu", "--use-pytorch-cross-attention"])
import skimage.data  # noqa: E402
from transformers import AttentionInterface, AutoModel  # noqa: E402

from comfyui_dyno.nodes.kernels import attention, sparsity  # noqa: E402
from comfyui_dyno.nodes.levers.attention.budget import Budget, Settings  # noqa: E402
from comfyui_dyno.nodes.levers.attention.context import Context  # noqa: E402
from comfyui_dyno.nodes.levers.attention.token_order import token_order  # noqa: E402
from comfyui_dyno.profiling.quality import relative_error  # noqa: E402

DEVICE = torch.device("cuda" if GPU else "cpu")
PICTURES = ("chelsea", "coffee", "rocket", "astronaut")  # the design was chosen on the last
SETTINGS = [("8bit", 0.05), *(("sparse", max_error) for max_error in (0.02, 0.05, 0.1, 0.2))]
exact = torch.nn.functional.scaled_dot_product_attention


def pixels(name: str, side: int) -> Tensor:
    picture = torch.from_numpy(getattr(skimage.data, name)()).permute(2, 0, 1)[None] / 255
    picture = torch.nn.functional.interpolate(picture, (14 * side, 14 * side), mode="bicubic")
    mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return ((picture - mean) / spread).to(DEVICE)


def features(model: Any, picture: Tensor, attend: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
    AttentionInterface.register(
        "dyno", lambda _, q, k, v, *__, **___: (attend(q, k, v).transpose(1, 2).contiguous(), None)
    )
    model.set_attn_implementation("dyno")
    return model(picture).last_hidden_state


def within_budget(model: Any, picture: Tensor, side: int, settings: Settings) -> tuple[Tensor, list[float], Budget]:
    """The features, and each layer's true error on the inputs that it really got."""
    budget, errors = Budget(settings, Context(grid=(side, side)), grid_last=True), []

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        expected, found = exact(q, k, v), budget.attend(q, k, v, None, None)
        errors.append(0.0 if found is None else relative_error(found, expected))
        return expected if found is None else found

    budget.start_call(side * side)
    return features(model, picture, attend), errors, budget


def budgets(model: Any, pictures: list[Tensor], side: int) -> None:
    print("| Back end | Budget | Within 1.25 times it | Worst | Density | Exact layers | Misses | Features |")
    expected = [features(model, picture, exact) for picture in pictures]
    for backend, max_error in SETTINGS:
        runs = [within_budget(model, picture, side, Settings(backend, max_error, force=True)) for picture in pictures]
        errors = [error / max_error for _, its_errors, _ in runs for error in its_errors]
        outcomes = [layer.steps[0] for *_, b in runs for shape in b.shapes.values() for layer in shape.layers.values()]
        final = statistics.fmean(relative_error(run[0], theirs) for run, theirs in zip(runs, expected, strict=True))
        cells = (
            backend, f"{max_error:.0%}", f"{sum(error <= 1.25 for error in errors)} of {len(errors)}",
            f"{max(errors):.2f}", f"{statistics.fmean(each.density for each in outcomes):.2f}",
            sum(each.error is None for each in outcomes), sum(run[2].misses for run in runs), f"{final:.1%}",
        )  # fmt: skip
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def choices(model: Any, pictures: list[Tensor], side: int) -> None:
    """A layer's mean error with each part of the design taken away, and in each precision."""

    def dropping(*call: Any) -> None:
        attention.attend_into(*call[:-1], call[-1]._replace(dropped=0 * call[-1].dropped))

    tiles, errors = token_order(side * side + 1, (side, side), True, DEVICE), defaultdict(list)
    ungrouped = sparsity.REFERENCE._replace(positions_into=lambda positions, *_: positions.zero_())
    kernels, precision = attention.REFERENCE, attention.PRECISIONS["int8+fp8"]

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        expected = exact(q, k, v)
        quarter, by_place = (
            sparsity.rank(how, q, k, v, None, tiles).select(0.25) for how in (sparsity.REFERENCE, ungrouped)
        )
        variants = {f"every block, {name}": (kernels, types, None) for name, types in attention.PRECISIONS.items()} | {
            "a quarter": (kernels, precision, quarter),
            "a quarter, the rest dropped": (kernels._replace(attend_into=dropping), precision, quarter),
            "a quarter, tokens grouped by place alone": (kernels, precision, by_place),
        }
        for name, (*how, selection) in variants.items():
            errors[name].append(relative_error(attention.attend(*how, q, k, v, None, selection), expected))
        return expected

    for picture in pictures:
        features(model, picture, attend)
    for name, found in errors.items():
        print(f"{name}: {statistics.fmean(found):.1%} on average, {max(found):.1%} at worst")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--side", type=int, default=96, help="tokens along each side of the picture")
    parser.add_argument("--pictures", type=int, default=len(PICTURES))
    parser.add_argument("--choices", action="store_true", help="what each part of the design is worth")
    arguments = parser.parse_args()
    model = AutoModel.from_pretrained("facebook/dinov2-small").to(DEVICE)
    pictures = [pixels(name, arguments.side) for name in PICTURES[: arguments.pictures]]
    (choices if arguments.choices else budgets)(model, pictures, arguments.side)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
