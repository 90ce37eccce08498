"""The pieces from which each contender's workflow is put together."""

from __future__ import annotations

from model_files import file_name
from rig import Chain, Node

LORA: Node = ("LoraLoaderModelOnly", {"lora_name": file_name("lora"), "strength_model": 1.0})
LEVERS: Chain = [("DynoAttention", {}), ("DynoCompile", {})]
PEER: Node = ("UnetLoaderGGUF", {"unet_name": file_name("gguf")})
BY_BLOCK: Node = ("BenchCompileBlocks", {})
HALF: Node = ("BenchOffloadHalf", {})


def stock(format: str = "bf16") -> Node:
    return "UNETLoader", {"unet_name": file_name(format), "weight_dtype": "default"}


def dyno(format: str, compute: str = "auto", **more: object) -> Node:
    return "DynoLoadModel", {"model_name": file_name(format), "compute": compute, **more}
