"""Formats: named tensors to packed weights under ComfyUI's names."""
