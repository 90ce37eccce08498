"""Everything that runs inside ComfyUI."""
