"""A table of token embeddings that stays packed. Decoding a whole one takes seconds, and a prompt needs a few rows."""

from __future__ import annotations

from typing import Any

import comfy.ops
import torch
from comfy.text_encoders.llama import BaseQwen3
from torch import Tensor

from ..host.torch_modules import LoadsItself
from ..kernels import dequantise
from .layer import Operations, PackedLinear
from .storage import is_packed, packed


class PackedEmbedding(PackedLinear):
    """To the engine it is the linear layer that scores each token, so it is paged, patched and saved as one."""

    def forward(self, tokens: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:  # type: ignore[override]
        def look_up(weight: Tensor, _: Any) -> Tensor:
            if is_packed(weight) and not (self.adapter and self.adapter.patches):
                return dequantise.dense(packed(weight).take_rows(tokens.flatten()))
            table = self.convert_weight(weight.to(torch.float32))
            return (self.adapter.merged_into(table) if self.adapter else table)[tokens.flatten()]

        return self._rounded(self._with_weight(tokens.device, torch.float32, look_up), tokens, out_dtype)

    def host_rows(self, tokens: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        """Newer hosts ask this as they write text, if the table is not on the card. Only the rows are sent there."""
        if self.adapter and self.adapter.patches:  # the host cannot tell, since this layer declines its patches
            return self(tokens, out_dtype)
        rows = packed(self.weight).take_rows(tokens.flatten().to(self.weight.device))
        return self._rounded(dequantise.dense(rows).to(tokens.device), tokens, out_dtype)

    def _rounded(self, rows: Tensor, tokens: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        """As a table that is decoded at load."""
        return rows.view(*tokens.shape, -1).half().to(self.weight_comfy_model_dtype).to(dtype=out_dtype)

    def logits(self, x: Tensor) -> Tensor:
        return super().forward(x)


class Embedding(LoadsItself, comfy.ops.manual_cast.Embedding):
    """Becomes a `PackedEmbedding` if it is given a packed table."""

    def load_own(self, state_dict: dict[str, Any], prefix: str, metadata: Any, missing: list[str]) -> bool:
        weight: Any = state_dict.get(f"{prefix}weight")
        if not is_packed(weight):
            return False
        self.in_features, self.out_features = self.embedding_dim, weight.shape[0]  # converters drop spare rows
        self.weight_comfy_model_dtype, self.__class__ = self.weight.dtype, PackedEmbedding
        self.adopt(weight)
        return True


class EncoderOperations(Operations):
    Embedding = Embedding


def tie_output_layers(encoder: torch.nn.Module) -> None:
    """To write text, a model with no output layer multiplies by its table, which the host would decode in plain
    PyTorch for each token."""
    for model in (network.model for network in encoder.modules() if isinstance(network, BaseQwen3)):
        if isinstance(model.embed_tokens, PackedEmbedding) and not model.config.lm_head:
            model.lm_head, model.config.lm_head = model.embed_tokens.logits, True
