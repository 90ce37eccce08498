"""Each reference against an outside decoder, and each Triton kernel against its reference.
Without a GPU the kernels run in Triton's interpreter."""

import random
from dataclasses import replace
from unittest.mock import Mock

import comfy_kitchen
import gguf
import pytest
import torch
from comfy_kitchen.tensor import int8_utils

from comfyui_dyno.nodes.engine import matmul
from comfyui_dyno.nodes.engine.selfcheck import MAX_FAST_ERROR
from comfyui_dyno.nodes.kernels import dequantise, quantise
from comfyui_dyno.nodes.kernels.backends import REFERENCE, triton_backend
from comfyui_dyno.nodes.kernels.ggml import BLOCK_TYPES
from comfyui_dyno.nodes.kernels.packed_weight import PackedWeight, Segment, join
from comfyui_dyno.profiling.quality import relative_error
from support import encoders

scaled_mm_triton = pytest.importorskip("comfyui_dyno.nodes.kernels.scaled_mm_triton")

pytestmark = [pytest.mark.also_gpu, pytest.mark.rtx]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16  # the interpreter rounds to bfloat16 wrongly
CODECS = [*BLOCK_TYPES, *dequantise.BYTE_TYPES, *dequantise.NIBBLE_VALUES]
BOTH_LARGE = pytest.param(130, 2304, marks=pytest.mark.gpu)
EIGHT_BIT = [torch.int8, pytest.param(quantise.FP8, marks=pytest.mark.gpu)]  # the interpreter is slow


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_segment(codec, rows, cols):
    """Any bytes at all, except those that would make a scale infinite or NaN."""
    if codec in BLOCK_TYPES:
        block = BLOCK_TYPES[codec]
        blocks = torch.randint(0, 256, (rows * cols // block.weights * 4, block.size), dtype=torch.uint8)
        blocks = blocks[block.decode(blocks).abs().amax(dim=1) < 6e4][: rows * cols // block.weights]
        return Segment(codec, blocks.reshape(rows, -1), cols)
    extras = {"row_scale": torch.rand(rows) + 0.5, "col_scale": torch.rand(cols) + 0.5}
    if codec == "mxfp8":
        extras["scales"] = torch.randint(110, 130, (rows, cols // 32), dtype=torch.uint8)
    if codec in dequantise.BYTE_TYPES:
        values = (torch.randn(rows, cols) * 30).clamp(-127, 127).to(dequantise.BYTE_TYPES[codec])
        return Segment(codec, values.view(torch.uint8), cols, **extras)
    if codec.startswith("e2m1"):
        extras["scales"] = torch.randint(0, 127, (rows, cols // 16), dtype=torch.uint8)
    elif codec in ("nf4", "bnb_fp4"):
        extras["scales"] = torch.rand(rows, cols // 64)
    else:
        extras["scales"] = torch.randn(rows, cols // 64).half()
    if codec == "uint4":
        extras["zeros"] = torch.randn(rows, cols // 64).half()
    return Segment(codec, torch.randint(0, 256, (rows, cols // 2), dtype=torch.uint8), cols, **extras)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_reference_matches_the_gguf_package(kind):
    data, expected = encoders.ggml_blocks(torch.randn(6, 512) * torch.rand(512), kind)
    torch.testing.assert_close(
        dequantise.decode(Segment(kind, torch.tensor(data), 512)), expected, rtol=1e-6, atol=1e-7
    )

    noise = random_segment(kind, 8, 512)
    expected = torch.tensor(gguf.quants.dequantize(noise.codes.numpy(), encoders.GGML[kind]))
    torch.testing.assert_close(dequantise.decode(noise), expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("codec", CODECS)
def test_unpacking_matches_the_reference_and_stays_in_its_place(codec):
    chance = random.Random(codec)
    for rank in (0, 0, chance.choice([16, 32, 48]), chance.choice([80, 112])):
        rows, cols, top, left = (
            chance.randint(1, 80) if rank != 32 else chance.randint(257, 300),  # more than one program's
            256 * chance.randint(1, 3),
            chance.randint(0, 3),
            16 * chance.randint(0, 2),
        )
        segment = replace(random_segment(codec, rows, cols), top=top, left=left).to(DEVICE)
        out, expected = (torch.full((top + rows + 1, left + cols + 16), torch.nan, device=DEVICE) for _ in range(2))
        factors = (
            (torch.randn(rank, out.shape[1], device=DEVICE), torch.randn(len(out), rank, device=DEVICE))
            if rank
            else None
        )
        triton_backend().dequantise_into(out, segment, None, factors)
        dequantise.dequantise_into(expected, segment, None, factors)
        assert torch.equal(out.isnan(), expected.isnan())
        peaks = expected.nan_to_num().abs().amax(dim=1, keepdim=True)
        assert ((out - expected).nan_to_num().abs() <= 1e-6 * peaks).all()


@pytest.mark.parametrize("dtype", EIGHT_BIT)
@pytest.mark.parametrize("codec", ["Q4_K", "Q8_0", "int4", "e2m1_high_first", "int8", "nf4", "mxfp8"])
def test_unpacking_to_eight_bits(codec, dtype):
    segment = random_segment(codec, 9, 512).to(DEVICE)
    scale = quantise.row_scales(dequantise.decode(segment), dtype)
    out, expected = (torch.empty(9, 512, dtype=dtype, device=DEVICE) for _ in range(2))
    triton_backend().dequantise_into(out, segment, scale)
    dequantise.dequantise_into(expected, segment, scale)
    assert (out.float() != expected.float()).float().mean() < 0.01  # ties may fall either way
    assert relative_error(out, expected) < 0.01


def test_four_bit_codes_with_only_a_scale_for_each_row():
    segment = replace(random_segment("int4", 20, 512), scales=None, col_scale=None).to(DEVICE)
    out = torch.empty(20, 512, device=DEVICE)
    triton_backend().dequantise_into(out, segment)
    torch.testing.assert_close(out, dequantise.decode(segment))


@pytest.mark.parametrize("offset", [2, 4, 16])
def test_codes_that_begin_anywhere_in_memory(offset):
    segment = random_segment("Q6_K", 3, 256).to(DEVICE)
    room = segment.codes.new_zeros(offset + segment.codes.numel())
    shifted = replace(segment, codes=room[offset:].view(3, -1).copy_(segment.codes))
    out = torch.empty(3, 256, device=DEVICE)
    triton_backend().dequantise_into(out, shifted)
    torch.testing.assert_close(out, dequantise.decode(segment))


def test_a_later_launch_does_not_take_a_variant_that_was_made_for_other_arguments():
    room = torch.randn(4 * 300 + 8, device=DEVICE)
    for dtype, start, rows, cols in [(HALF, 0, 4, 256), (HALF, 8, 2, 256), (HALF, 1, 4, 256), (HALF, 0, 4, 250),
                                     (torch.float32, 0, 4, 256)] * 2:  # fmt: skip
        x = room.to(dtype)[start : start + rows * cols].view(rows, cols)
        codes, scale = x.new_zeros(x.shape, dtype=torch.int8), x.new_zeros(rows, dtype=torch.float32)
        triton_backend().quantise_rows_into(codes, scale, x)
        assert relative_error(codes * scale[:, None], x) < 0.012


@pytest.mark.parametrize("group", [4, 16, 64, 256])
@pytest.mark.newest
def test_rotation_matches_comfy_kitchen(group):
    x = torch.randn(5, 768, device=DEVICE)
    expected = int8_utils._rotate_activation(x, int8_utils._build_hadamard(group, device=DEVICE), group)
    assert relative_error(quantise.rotate(x, group), expected) < 1e-6
    assert relative_error(triton_backend().rotate(x, group), expected) < 1e-6
    assert relative_error(triton_backend().rotate(x.to(HALF), group), expected) < 5e-3


@pytest.mark.parametrize("dtype", EIGHT_BIT)
@pytest.mark.parametrize(("cols", "rotation"), [(48, 0), (768, 0), (768, 256), (320, 64), (10240, 256)])
def test_quantised_rows_stand_for_their_input(cols, rotation, dtype):
    x = torch.randn(4, cols + 16, device=DEVICE).to(HALF)[:, :cols]  # rows need not be adjacent
    x[1] = 0
    codes, scale = x.new_empty(x.shape, dtype=dtype), x.new_empty(4, dtype=torch.float32)
    triton_backend().quantise_rows_into(codes, scale, x, rotation)
    expected = quantise.rotate(x.float(), rotation) if rotation else x.float()
    assert relative_error(codes.float() * scale[:, None], expected) < (0.03 if dtype.is_floating_point else 0.012)
    torch.testing.assert_close(scale, quantise.quantise_rows(x, dtype, rotation)[1], rtol=0.01, atol=0)
    assert not codes[1].float().any()


@pytest.mark.parametrize("dtype", [torch.int8, quantise.FP8])
@pytest.mark.parametrize(("rows", "cols", "depth", "rank"), [(9, 48, 80, 0), (130, 272, 256, 48), (1100, 144, 128, 16)])
def test_scaled_product_against_float64(rows, cols, depth, rank, dtype):
    (x, x_scale), (w, w_scale) = (
        quantise.quantise_rows(torch.randn(n, depth, device=DEVICE), dtype) for n in (rows, cols)
    )
    bias, hidden, up = (torch.randn(s, device=DEVICE).to(HALF) for s in ((cols,), (rows, rank), (cols, rank)))
    expected = (
        (x.double() * x_scale[:, None]) @ (w.double() * w_scale[:, None]).T + hidden.double() @ up.double().T + bias
    )
    for kernels, uncompiled in ((REFERENCE, False), (triton_backend(), False), (triton_backend(), True)):
        out = kernels.scaled_mm(x, x_scale, w, w_scale, bias, (hidden, up) if rank else None, HALF, uncompiled)
        assert relative_error(out, expected) < 3e-3


@pytest.mark.gpu
@pytest.mark.fp8
@pytest.mark.parametrize(("cols", "depth"), [(3072, 3072), (12288, 3072), (3072, 12288)])
def test_a_text_of_any_length_has_an_fp8_product_at_qwen_images_widths(cols, depth):
    w, w_scale = quantise.quantise_rows(torch.randn(cols, depth, device=DEVICE), quantise.FP8)
    dense, bias = (w.double() * w_scale[:, None]).T, torch.randn(cols, device=DEVICE).to(HALF)
    for rows in range(matmul.FEWEST_FAST_ROWS, 70):
        x, x_scale = quantise.quantise_rows(torch.randn(rows, depth, device=DEVICE), quantise.FP8)
        out = triton_backend().scaled_mm(x, x_scale, w, w_scale, bias, None, HALF)
        assert relative_error(out, (x.double() * x_scale[:, None]) @ dense + bias) < MAX_FAST_ERROR, rows


def test_a_product_that_cublas_refuses_goes_to_dynos_kernel(monkeypatch):
    monkeypatch.setattr(scaled_mm_triton, "tiling", lambda device: scaled_mm_triton.HOPPER)
    monkeypatch.setattr(scaled_mm_triton, "_product", lambda *_: "ours")
    operands = *quantise.quantise_rows(torch.ones(16, 32), quantise.FP8) * 2, None, None, torch.bfloat16
    monkeypatch.setattr(torch, "_scaled_mm", Mock(side_effect=RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED")))
    assert triton_backend().scaled_mm(*operands) == "ours"
    monkeypatch.setattr(torch, "_scaled_mm", Mock(side_effect=torch.OutOfMemoryError()))
    with pytest.raises(torch.OutOfMemoryError):
        triton_backend().scaled_mm(*operands)


@pytest.mark.parametrize(("rows", "depth", "rank"), [(9, 80, 16), (130, 384, 64), (600, 272, 144)])
def test_a_loras_first_product_against_float64(rows, depth, rank, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(scaled_mm_triton, "tiling", lambda device: scaled_mm_triton.HOPPER)
    room, down = (torch.randn(shape, device=DEVICE).to(HALF) for shape in ((rows, 2 * depth), (rank, depth)))
    for x in (room[:, :depth], room[:, :depth].contiguous()):
        assert relative_error(triton_backend().low_rank_mm(x, down), x.double() @ down.double().T) < 3e-3


@pytest.mark.fp8
@pytest.mark.parametrize(("rows", "depth", "rank"), [(9, 80, 16), (130, 384, 80)])
def test_a_loras_first_product_from_codes_against_float64(rows, depth, rank):
    x, down = torch.randn(rows, depth, device=DEVICE), torch.randn(rank, depth, device=DEVICE).to(HALF)
    codes, scale = quantise.quantise_rows(x * torch.rand(rows, 1, device=DEVICE), quantise.FP8)
    expected = codes.double() * scale[:, None] @ down.double().T
    for backend in (triton_backend(), REFERENCE):
        assert relative_error(backend.low_rank_mm(codes, down, scale), expected) < 3e-3


@pytest.mark.parametrize(("rows", "cols"), [(16, 64), (37, 208), (130, 272), (5, 2304), BOTH_LARGE])
def test_nvfp4_quantiser_gives_comfy_kitchens_codes(rows, cols):
    x = (torch.randn(rows, cols, device=DEVICE) * torch.rand(rows, 1, device=DEVICE) ** 4).to(HALF)
    x[0, :16] = 0
    for scale in (
        quantise.nvfp4_scale(x),
        torch.tensor(2.0**-11, device=DEVICE),  # it saturates, and has ties in the codes
        torch.tensor(3.5 / (448 * 6), device=DEVICE),  # ties in the block scales
    ):
        with comfy_kitchen.use_backend("eager"):
            expected_codes, expected_scales = comfy_kitchen.quantize_nvfp4(x, scale, pad_16x=True)
        codes, scales = triton_backend().quantise_nvfp4(x, scale)
        assert torch.equal(scales.view(torch.uint8), expected_scales.view(torch.uint8))
        assert torch.equal(codes, expected_codes)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("ranks", [(32, 32), (16, 48), (0, 16)])
def test_joined_weights_stand_for_their_parts_and_equal_ranks_take_no_more_room(dim, ranks):
    parts = [
        PackedWeight("svdquant", (random_segment("int4", rows, cols),), **factors)
        for rank, (rows, cols) in zip(ranks, [(64, 128), (64, 192) if dim else (48, 128)], strict=True)
        for factors in [{"down": torch.randn(rank, cols), "up": torch.randn(rows, rank)} if rank else {}]
    ]
    whole = join(parts, dim)
    expected = [dequantise.decode(w.segments[0]) + (0 if w.up is None else w.up @ w.down) for w in parts]
    assert relative_error(dequantise.dense(whole), torch.cat(expected, dim)) < 1e-6
    if ranks[0] == ranks[1]:
        assert whole.down.numel() + whole.up.numel() == sum(w.down.numel() + w.up.numel() for w in parts)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    ("product", "bound"), [("exact", 6e-3), ("int8", 0.03), pytest.param("fp8", 0.05, marks=pytest.mark.gpu)]
)
def test_a_layer_of_two_segments_with_factors_and_a_lora(dim, product, bound):
    def half(*shape):
        return (torch.randn(shape, device=DEVICE) / 4).to(HALF)

    halves = [
        PackedWeight(
            "svdquant", (random_segment("int4", 64, 256).to(DEVICE),), down=half(16, 256), up=half(64, 16) * 40
        )
        for _ in range(2)
    ]
    weight = join(halves, dim)
    rows, cols = weight.shape
    x, bias, lora = half(20, cols), half(rows) * 40, (half(16, cols), half(rows, 16) * 40)
    matrix = torch.cat([dequantise.dense(w).double() for w in halves], dim) + lora[1].double() @ lora[0].double()
    for kernels in (REFERENCE, triton_backend()):
        path = matmul.Matmul(product, kernels)
        out = matmul.linear(x, weight, bias, path, matmul.weight_scale(weight, path, HALF), lora)
        assert relative_error(out, x.double() @ matrix.T + bias) < bound
