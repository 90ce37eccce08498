"""Timers, kernel capture, findings and the report. Nothing here imports ComfyUI."""
