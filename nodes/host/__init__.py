"""All that we assume about ComfyUI and torch's private parts, the journal, and output files."""
