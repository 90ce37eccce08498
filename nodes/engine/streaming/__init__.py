"""Places each block's weights: on the card where they fit, and otherwise streamed to it just before they run."""

from .run import Run, add_streaming, placing_controlnet, run_of
from .text_encoder import add_encoder_streaming

__all__ = ["Run", "add_encoder_streaming", "add_streaming", "placing_controlnet", "run_of"]
