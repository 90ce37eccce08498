"""Our encoders, read back by the gguf package and held to llama.cpp's, and error feedback against float64."""

import gguf
import pytest
import torch

from comfyui_dyno.nodes.formats import encoding, svdquant
from comfyui_dyno.nodes.kernels import dequantise, ggml_encode, rounding
from comfyui_dyno.profiling.quality import relative_error
from support.encoders import GGML, ggml_blocks

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def read_back(matrix, kind, moments=None):
    codes = ggml_encode.encode(matrix.to(DEVICE), kind, moments).cpu()
    return torch.tensor(gguf.quants.dequantize(codes.numpy(), GGML[kind]))


def inputs(cols, seed=0):
    """A few directions and a few columns carry most of them, as in a trained network."""
    torch.manual_seed(seed)
    x = torch.randn(2048, 24) @ torch.randn(24, cols) / 3 + torch.randn(2048, cols) / 2
    x = x * torch.randn(cols).mul(0.7).exp()
    blocks = x[:1024].unflatten(1, (-1, rounding.block_width(cols))).transpose(0, 1).to(DEVICE)
    return x[1024:], rounding.Moments(blocks.mT @ blocks / 1024)


@pytest.mark.parametrize("kind", ggml_encode.TYPES)
@pytest.mark.parametrize("tails", [0.0, 0.6])
def test_each_type_is_within_0_3_db_of_llama_cpp(kind, tails):
    torch.manual_seed(0)
    matrix = 0.02 * torch.randn(32, 512) * torch.randn(32, 512).mul(tails).exp()
    ours, theirs = (relative_error(m, matrix) for m in (read_back(matrix, kind), ggml_blocks(matrix, kind)[1]))
    assert ours < theirs * 10 ** (0.3 / 20)


@pytest.mark.parametrize("kind", ggml_encode.TYPES)
@pytest.mark.parametrize("calibrated", [False, True])
def test_zeros_constants_and_one_sided_rows_survive(kind, calibrated):
    torch.manual_seed(0)
    matrix = torch.stack(
        [torch.zeros(256), torch.ones(256), -torch.ones(256), torch.rand(256) + 3, 900 * torch.randn(256)]
    )
    moments = rounding.Moments(torch.zeros(1, 256, 256, device=DEVICE)) if calibrated else None  # of a dead input
    found, theirs = read_back(matrix, kind, moments), ggml_blocks(matrix, kind)[1]
    assert not found[0].any()
    for row in range(1, 5):
        assert relative_error(found[row], matrix[row]) < 1.2 * relative_error(theirs[row], matrix[row]) + 2e-3


@pytest.mark.parametrize("seed", range(3))
def test_error_feedback_is_gptq(seed):
    """The paper's own update, from the inverse Hessian, one column at a time."""
    _, moments = inputs(32, seed)
    matrix, step = torch.randn(8, 32, dtype=torch.float64), 0.5
    inverse, left, expected = moments.damped[0].cpu().double().inverse(), matrix.clone(), torch.empty_like(matrix)
    for column in moments.order[0].tolist():
        expected[:, column] = (left[:, column] / step).round().clamp(-4, 3)
        left -= torch.outer((left[:, column] - step * expected[:, column]) / inverse[column, column], inverse[column])
        inverse = inverse - torch.outer(inverse[column], inverse[column]) / inverse[column, column]
    grid = rounding.Grid(torch.full((8, 2), step, device=DEVICE), None, rounding.between(-4, 3))
    assert torch.equal(rounding.rounded(matrix.float().to(DEVICE), grid, moments).cpu().double(), expected)


@pytest.mark.parametrize("kind", ["Q3_K", "Q4_K", "nvfp4", "svdquant", "awq"])
def test_calibration_halves_the_error_on_inputs_that_it_did_not_see(kind):
    x, moments = inputs(512)
    matrix = torch.randn(128, 512, device=DEVICE) / 20

    def error(moments):
        if kind == "svdquant":
            weight = svdquant.encode(matrix, moments, 16, torch.bfloat16, False)
        else:
            weight = (
                svdquant.encode_awq(matrix, moments, torch.bfloat16)
                if kind == "awq"
                else encoding.encode(matrix, kind, moments)
            )
        return relative_error(x @ dequantise.dense(weight).cpu().T, x @ matrix.cpu().T)

    assert error(moments) < 0.5 * error(None) < 0.1


def test_the_moments_of_some_columns():
    x, _ = inputs(768)
    blocks = x.unflatten(1, (3, 256)).transpose(0, 1)
    part = rounding.Moments(blocks.mT @ blocks).of_columns(slice(128, 512)).blocks
    torch.testing.assert_close(part, torch.stack([own.T @ own for own in x[:, 128:512].split(128, dim=1)]))
