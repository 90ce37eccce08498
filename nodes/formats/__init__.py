"""Model files: from named tensors to packed weights under ComfyUI's names, and back."""
