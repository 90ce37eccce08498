"""Containers: bytes on disk to named tensors."""
