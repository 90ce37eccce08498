"""ComfyUI runs this before it imports torch. Only then can the driver be told where to keep its compiled code."""

import importlib
import importlib.util
import sys
from pathlib import Path

# ComfyUI has not yet imported the pack, and will do so under a name of its own choice.
_spec = importlib.util.spec_from_file_location("dyno_before_torch", Path(__file__).with_name("__init__.py"))
assert _spec is not None
sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
importlib.import_module(".nodes.host.cache_folder", _spec.name).choose_cache_folder()
