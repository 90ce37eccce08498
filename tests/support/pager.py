"""Dynamic VRAM and a copy stream, modelled for any device.

The pager follows comfy-aimdo's rules: pages are claimed and pinned, a watermark falls when memory is needed, and a
page that was taken back has lost its contents and has a new serial number.
"""

import ctypes
from types import SimpleNamespace

import comfy.model_management
import torch
from comfy.memory_management import vram_aligned_size
from comfy.model_patcher import LowVramPatch

from comfyui_dyno.nodes.engine.streaming import run as streaming
from comfyui_dyno.nodes.engine.streaming import text_encoder
from comfyui_dyno.nodes.host import dynamic_vram, transfers

PAGE = 1 << 13
LOST = 0xFF  # as floats of any width, these bytes are NaN


class Vbar:
    base_addr = 1 << 40

    def __init__(self, size, capacity, device):
        self.max_size, self.capacity = size, capacity
        self.memory = torch.full((size,), LOST, dtype=torch.uint8, device=device)
        self.watermark, self.resident, self.serials, self.pins = size // PAGE, set(), {}, {}

    def _pages(self, address, size):
        return range((address - self.base_addr) // PAGE, -(-(address - self.base_addr + size) // PAGE))

    def _free(self, page):
        if page in self.resident and not self.pins.get(page):
            self.resident.remove(page)
            self.memory[page * PAGE : (page + 1) * PAGE] = LOST

    def shrink_to(self, capacity, wanted=()):
        self.capacity = capacity
        missing = {page for page in wanted if page < self.watermark} - self.resident
        while self.watermark and (len(self.resident) + len(missing)) * PAGE > capacity:
            self.watermark -= 1
            self._free(self.watermark)
            missing.discard(self.watermark)

    def fault(self, address, size):
        pages = self._pages(address, size)
        self.shrink_to(self.capacity, pages)
        if pages.stop > self.watermark:
            return None
        for page in pages:
            self.serials[page] = self.serials.get(page, 0) + (page not in self.resident)
            self.pins[page] = self.pins.get(page, 0) + 1
            self.resident.add(page)
        return (ctypes.c_uint32 * len(pages))(*(self.serials[page] for page in pages))

    def unpin(self, address, size):
        for page in self._pages(address, size):
            self.pins[page] -= 1
            assert self.pins[page] >= 0
            if page >= self.watermark:
                self._free(page)

    def set_watermark(self, size):
        self.watermark = -(-size // PAGE)
        for page in [page for page in self.resident if page >= self.watermark]:
            self._free(page)

    def loaded_size(self):
        return len(self.resident) * PAGE


class LateLink(transfers.Link):
    """A copy lands only when it is waited for."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.queue, self.done = [], 0

    def copy(self, work, after, pinned_bytes=0):
        self.queue.append(work)
        return len(self.queue)

    def wait(self, copied):
        while self.done < (copied or 0):
            self.done += 1
            self.queue[self.done - 1]()

    def drain(self):
        self.wait(len(self.queue))


def small_card(monkeypatch, model, share):
    """Gives the model a card that holds `share` of it, beside the activations. Each load prepares the layers as
    dynamic VRAM does, and so merges no LoRA."""
    size = model.model_size()
    vbar = Vbar(2 * size // PAGE * PAGE, 2 * size, model.load_device)
    card = SimpleNamespace(room=int(share * size), vbar=vbar, pinned={}, pins=True)

    class Pager(dynamic_vram.Pager):
        def tensor(self, span):
            return self.vbar.memory[span[0] - Vbar.base_addr :][: span[1]]

        def room(self):
            run = streaming.run_of(model.model)
            return card.room - (run.streamer.allocated_bytes if run else 0)

        room_beside_the_prompts_models = room

    def load(patchers, **_):
        for patcher in [patcher for patcher in patchers if patcher.model is model.model]:
            card.vbar.watermark = card.vbar.max_size // PAGE
            for path, layer in patcher.model.named_modules():
                # On a GPU the host would page a layer outside the blocks, by means that are not modelled here.
                is_modelled = "blocks." in path or patcher.load_device.type == "cpu"
                if hasattr(layer, "in_features") and path.count(".") > 2 and is_modelled:
                    card.end = getattr(card, "end", Vbar.base_addr)
                    if "_v" not in vars(layer):
                        layer._v = card.vbar, card.end, vram_aligned_size([layer.weight, layer.bias])
                        card.end += layer._v[2]
                    key = f"{path}.weight"
                    layer.weight_lowvram_function = (
                        LowVramPatch(key, patcher.patches) if key in patcher.patches else None
                    )
                elif layer._parameters and not layer._modules:
                    layer.to(patcher.load_device)
            for callback in patcher.get_all_callbacks("on_load_after"):
                callback(patcher, patcher.load_device, 0, False, False)

    def pin(tensor):
        card.pinned |= {tensor.data_ptr(): tensor.nbytes} if card.pins else {}
        return card.pins

    memory = comfy.model_management
    monkeypatch.setattr(memory, "load_models_gpu", load)
    monkeypatch.setattr(memory, "ensure_pin_registerable", lambda size: True)
    monkeypatch.setattr(memory, "ensure_pin_budget", lambda size: True)
    monkeypatch.setattr(memory, "pin_memory", pin)
    monkeypatch.setattr(memory, "unpin_memory", lambda tensor: card.pinned.pop(tensor.data_ptr()))
    for module in (streaming, text_encoder):
        monkeypatch.setattr(module, "GUESSED_ACTIVATIONS", 0)
        monkeypatch.setattr(module, "pager_of", lambda patcher: Pager(card.vbar, patcher.load_device))
    return card


def load_half(models, **_):
    """As the classic patcher loads on a small card."""
    for model in models:
        model.detach()
        model.partially_load(model.load_device, model.model_size() // 2)
        assert model.model.model_lowvram
