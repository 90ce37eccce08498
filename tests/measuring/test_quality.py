import math

import pytest
import torch

from comfyui_dyno.profiling import quality


@pytest.mark.parametrize("chunk", [7, 1000, 1 << 21])
def test_relative_error_against_float64_however_it_is_split(monkeypatch, chunk):
    monkeypatch.setattr(quality, "_CHUNK", chunk)
    expected, noise = torch.randn(2, 40, 50, generator=torch.Generator().manual_seed(chunk)).bfloat16()
    value = (expected + noise / 10).T.contiguous().T  # laid out otherwise
    error = (value.double() - expected.double()).norm() / expected.double().norm()
    assert quality.relative_error(value, expected) == pytest.approx(float(error), rel=1e-5)
    value[-1, -1] = torch.nan
    assert quality.relative_error(value, expected) == math.inf
