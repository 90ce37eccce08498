"""What ComfyUI has gained since 0.30, modelled on its source."""

import importlib.metadata
import re
from contextlib import nullcontext

import comfy.ldm.flux.math
import comfy.model_management
import comfy.sd
import pytest
import torch
from architectures import TINY
from comfy.cli_args import args
from comfy.ldm.modules.attention import attention_basic
from comfy.model_patcher import ModelPatcher
from comfy.text_encoders.llama import Llama2_

from comfyui_dyno.nodes.blocks import streams
from comfyui_dyno.nodes.engine.streaming import add_streaming
from comfyui_dyno.nodes.host import malloc_graph, remedies
from comfyui_dyno.nodes.host.peak_memory import peak_bytes
from comfyui_dyno.nodes.kernels import launcher, selfcheck
from comfyui_dyno.nodes.levers.attention.node import DynoAttention
from comfyui_dyno.nodes.levers.cache.node import DynoCache
from comfyui_dyno.nodes.levers.compile.node import DynoCompile
from comfyui_dyno.nodes.loading.text_encoder_loader import load_text_encoder
from comfyui_dyno.nodes.making.nodes import DynoQuantize
from comfyui_dyno.nodes.measuring.inspect.block_inputs import layer_inputs
from comfyui_dyno.nodes.measuring.inspect.replay import capture_call
from comfyui_dyno.nodes.measuring.sampling_setup import Setup
from comfyui_dyno.profiling.quality import relative_error
from support import comfy_compiler, encoders, llama_cpp, pager, tiny_clip
from support.models import FORMATS, dense_model, load, weights_of, write
from support.profiles import before_each_call, findings, lever, profile

H3, FLUX = TINY["minimax_h3"], TINY["flux"]


@pytest.fixture
def recorder(monkeypatch):
    monkeypatch.setattr(selfcheck, "verdicts", {})  # so that each trial runs inside a block
    return comfy_compiler.install(monkeypatch)


def first_block(model):
    return lever(DynoCache, model, method="first_block", threshold=1.0)


def test_the_model_of_the_compiler_passes_stock_and_catches_an_unguarded_cache(recorder, monkeypatch):
    H3.sample(dense_model("minimax_h3"), steps=2)
    assert (recorder.forwards, recorder.fatal_frees) == (2, 0)
    monkeypatch.setattr(malloc_graph, "comfy_compiler_off", nullcontext)
    monkeypatch.setattr(streams._Call, "is_in_place", lambda *_: False)  # so a skip gives back a tensor of its own
    H3.sample(first_block(dense_model("minimax_h3")))
    assert recorder.fatal_frees


@pytest.mark.parametrize(
    ("change", "recorded"),
    [
        (lambda model: model, True),
        (lambda model: lever(DynoAttention, model), True),
        (lambda model: lever(DynoAttention, model, backend="sage"), True),
        (lambda model: lever(DynoCache, model, threshold=1.0), True),
        (first_block, False),
        (lambda model: lever(DynoCompile, model), False),
        (lambda model: lever(DynoQuantize, model, format="fp8", compute="fast", product="fp8"), False),
    ],
    ids=["profiler", "attention", "missing attention", "forecast", "first_block", "compile", "packed"],
)
def test_no_lever_makes_a_fatal_free_and_only_those_that_must_turn_the_compiler_off(recorder, traced, change, recorded):
    profile(H3, change(dense_model("minimax_h3")), kernels=recorded, steps=4 if recorded else 3)
    assert (bool(recorder.forwards), recorder.fatal_frees) == (recorded, 0)
    assert not args.disable_comfy_compiler


@pytest.mark.skipif(torch.cuda.is_available(), reason="the model of the pager is for the CPU")
def test_streaming_makes_no_fatal_free(recorder, monkeypatch):
    add_streaming(model := dense_model("minimax_h3"))
    pager.small_card(monkeypatch, model, 0.1)
    _, run = profile(H3, model, steps=2)
    assert run["memory"]["streaming"]["streamed_blocks"] and not recorder.forwards


def test_capturing_makes_no_fatal_free(recorder, tmp_path):
    assert layer_inputs(dense_model("minimax_h3"), Setup(H3.conditioning(), {"samples": H3.latent()}), "blocks.1", 1)
    capture_call(model := dense_model("minimax_h3"), tmp_path / "call.safetensors", 1)
    H3.sample(model, steps=2)
    assert (recorder.forwards, recorder.fatal_frees) == (2, 0)


@pytest.mark.parametrize("users_flag", [False, True])
def test_a_cancelled_run_leaves_the_users_flag_as_it_was(monkeypatch, users_flag):
    def cancel(_):
        raise comfy.model_management.InterruptProcessingException

    monkeypatch.setattr(args, "disable_comfy_compiler", users_flag, raising=False)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        FLUX.sample(before_each_call(first_block(dense_model("flux")), cancel))
    assert args.disable_comfy_compiler is users_flag


@pytest.fixture
def with_a_preference(monkeypatch):
    """A FLUX whose checkpoint names an attention of its own, which here weakens the result. An override comes first."""

    def attend(*arguments, transformer_options, **named):
        if "optimized_attention_override" in transformer_options:
            return attention_basic(*arguments, transformer_options=transformer_options, **named)
        return 0.5 * attention_basic(*arguments, **named)

    monkeypatch.setattr(comfy.ldm.flux.math, "optimized_attention", attend)
    model = dense_model("flux")
    for block in model.model.diffusion_model.single_blocks:
        block.comfy_attention = torch.nn.Module()
        block.comfy_attention.function = attend
    return model


def test_auto_leaves_a_checkpoint_its_own_attention_and_forcing_says_that_it_does_not(with_a_preference):
    expected = FLUX.sample(with_a_preference, steps=1)
    picture, run = profile(FLUX, lever(DynoAttention, with_a_preference), steps=1)
    assert torch.equal(picture, expected) and "2 layers" in findings(run)["attention_left_to_checkpoint"]["evidence"]
    picture, run = profile(FLUX, lever(DynoAttention, with_a_preference, backend="flash"), steps=1)
    assert relative_error(picture, expected) > 0.01 and "attention_overrules_checkpoint" in findings(run)


def test_a_file_that_names_an_attention_loads(tmp_path):
    config = torch.tensor(list(b'{"attention": "comfy_kitchen_int8"}'), dtype=torch.uint8)
    tensors, markers, _ = encoders.native(weights_of("flux"), "fp8")
    tensors = encoders.with_markers(tensors, markers)
    plain = encoders.save(tmp_path / "plain.safetensors", tensors)
    naming = encoders.save(
        tmp_path / "naming.safetensors", tensors | {"single_blocks.0.comfy_attention.config": config}
    )
    assert torch.equal(FLUX.sample(load(naming), steps=1), FLUX.sample(load(plain), steps=1))


class PrefixBlock(torch.nn.Module):
    """As Qwen-Image 2.1's: it works in place, and is handed the function that attends."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = torch.nn.Linear(16, 48), torch.nn.Linear(16, 16)

    def forward(self, x, mod, pe, attn_fn, prefix_len, transformer_options):
        return x.add_(self.out(attn_fn(*self.qkv(x).chunk(3, dim=-1))), alpha=mod)


class PrefixNetwork(torch.nn.Module):
    """In the first step it runs its blocks twice, and the first pass fills a cache."""

    dtype = torch.float32

    def __init__(self):
        super().__init__()
        self.blocks, self.cache = torch.nn.ModuleList(PrefixBlock() for _ in range(3)), []

    def forward(self, x, timestep, context, transformer_options, **_):
        def fill(q, k, v):
            self.cache.append((k, v))
            return attention_basic(q, k, v, 2, transformer_options=transformer_options)

        def reading(cached):
            return lambda q, *own: attention_basic(
                q,
                *(torch.cat(pair, 1) for pair in zip(cached, own, strict=True)),
                2,
                transformer_options=transformer_options,
            )

        prefix, tokens = context[..., :16].clone(), x.flatten(2).transpose(1, 2).contiguous()
        for block in [] if self.cache else self.blocks:
            prefix = block(prefix, 1.0, None, fill, 0, transformer_options)
        for block, cached in zip(self.blocks, self.cache, strict=True):
            tokens = block(tokens, 0.5, None, reading(cached), prefix.shape[1], transformer_options)
        return tokens.transpose(1, 2).reshape(x.shape)


def test_a_blocks_side_effect_happens_once_under_every_lever(traced):
    model = dense_model("flux")
    network = model.model.diffusion_model = PrefixNetwork().requires_grad_(False)
    expected = FLUX.sample(model)
    levered = lever(DynoCache, lever(DynoCompile, lever(DynoAttention, model)), method="first_block", threshold=0.0)
    for _ in range(2):  # the second run knows the network's layout
        network.cache.clear()
        picture, run = profile(FLUX, levered)
        assert len(network.cache) == 3 and relative_error(picture, expected) < 1e-5
        assert not run["compile"]["fallbacks"] and "blocks_not_compiled" not in findings(run)


def test_a_packed_encoder_writes_text_with_the_compiler_off_and_a_dense_one_keeps_it(tmp_path, monkeypatch):
    def forward(*arguments, **named):
        flags.append(args.disable_comfy_compiler)
        return plain(*arguments, **named)

    def written(clip):
        flags.clear()
        return clip.generate(clip.tokenize("a red sailboat"), do_sample=False, max_length=3)

    packed, dense, kind = tiny_clip.write(tmp_path, monkeypatch, "qwen3")
    plain, flags = Llama2_.forward, []
    monkeypatch.setattr(args, "disable_comfy_compiler", False, raising=False)
    monkeypatch.setattr(Llama2_, "forward", forward)
    expected = written(load_text_encoder((dense,), kind))
    assert flags == [False] * 3
    assert written(clip := load_text_encoder((packed,), kind).clone()) == expected and flags == [True] * 3
    llama_cpp.encode(clip)
    assert flags == [True] * 4 and not args.disable_comfy_compiler


def test_rows_of_a_packed_table_are_gathered_where_it_lies_and_hold_its_lora(tmp_path, monkeypatch):
    packed, dense, kind = tiny_clip.write(tmp_path, monkeypatch, "t5")
    clip, key = load_text_encoder((packed,), kind), "t5xxl.transformer.shared.weight"
    table, expected = clip.cond_stage_model.t5xxl.transformer.shared, comfy.utils.load_torch_file(str(dense))
    expected, tokens = expected["shared.weight"], torch.tensor([[7], [32127]], device=clip.patcher.load_device)
    with monkeypatch.context() as paging:
        paging.setattr(type(table), "_with_weight", None)  # which would send for the whole table
        rows = table.host_rows(tokens, out_dtype=torch.float32)
    assert rows.device == tokens.device and torch.equal(rows.cpu(), expected[tokens.cpu()])
    assert clip.add_patches({key: ("diff", (torch.ones_like(expected),))})
    clip.load_model()
    assert relative_error(table.host_rows(tokens, out_dtype=torch.float32).cpu(), expected[tokens.cpu()] + 1) < 5e-3


@pytest.mark.parametrize("disable_mmap", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_the_host_can_tell_which_disk_a_model_is_on(tmp_path, monkeypatch, format, disable_mmap):
    def build(tensors, *arguments, **named):
        sources.update(getattr(tensor.untyped_storage(), "_comfy_source_path", None) for tensor in tensors.values())
        return plain(tensors, *arguments, **named)

    (path, _), plain, sources = write(tmp_path, format), comfy.sd.load_diffusion_model_state_dict, set()
    monkeypatch.setattr(comfy.sd, "load_diffusion_model_state_dict", build)
    monkeypatch.setattr(args, "disable_mmap", disable_mmap)
    load(path)
    assert sources - {None} == {str(path.resolve())}


def test_a_quantised_copy_is_built_with_the_hosts_choice_for_its_source(monkeypatch):
    def build(self, model, *arguments, fast_disk=False, **named):
        plain(self, model, *arguments, **named)
        self.fast_disk = fast_disk
        vars(model).setdefault("first_choice", fast_disk)  # dynamic VRAM keeps that of a network's first patcher

    plain = ModelPatcher.__init__
    monkeypatch.setattr(ModelPatcher, "__init__", build)
    model = dense_model("flux")
    model.fast_disk = True
    assert lever(DynoQuantize, model, format="fp8").model.first_choice


def test_the_peak_counts_what_is_held_together_and_no_view():
    def call():
        first = torch.ones(1000, device=device)
        total = (first * 2).add_(given).view(10, 100).sum(0)  # 4000 + 4000 + 400 bytes
        del first
        return torch.cat([total, given])  # 400 + 4400 bytes

    device = comfy.model_management.get_torch_device()
    given = torch.ones(1000, device=device)
    assert peak_bytes(call, device) == 8400


@pytest.fixture
def tritons_launcher():
    launcher.can_relaunch.cache_clear()
    yield pytest.importorskip("triton.backends.nvidia.driver").CudaLauncher
    launcher.can_relaunch.cache_clear()


def test_the_quick_launcher_knows_the_installed_triton(tritons_launcher):
    assert launcher.can_relaunch()


@pytest.mark.parametrize(("version", "is_alike"), [("3.9.0", True), ("4.0.0", True), ("4.0.0", False)])
def test_a_later_triton_keeps_the_quick_launcher_unless_its_own_has_changed(
    tritons_launcher, monkeypatch, version, is_alike
):
    def alike(
        self, gridX, gridY, gridZ, stream, function, kernel_metadata, launch_metadata, launch_enter_hook,
        launch_exit_hook, *args,
    ): ...  # fmt: skip

    monkeypatch.setattr("triton.__version__", version)
    monkeypatch.setattr(tritons_launcher, "__call__", alike if is_alike else lambda self, grid, stream, *args: None)
    assert launcher.can_relaunch() == is_alike


def test_the_triton_that_is_named_is_the_one_that_torch_requires(monkeypatch):
    required = re.search(r"triton ?[=~]=(\d+\.\d+)", " ".join(importlib.metadata.requires("torch")))
    named = {"2.12.1": "3.7", "2.13.0+cu130": "3.7", "2.15.0": "3.9", "2.16.0": "3.9"}
    for torch_version, triton_version in (named | ({torch.__version__: required[1]} if required else {})).items():
        monkeypatch.setattr(torch, "__version__", torch_version)
        assert f'=={triton_version}.*"' in remedies._install_triton()
