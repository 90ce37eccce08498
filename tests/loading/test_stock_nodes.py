"""Every stock node that takes a MODEL or a CLIP, on a packed one and on the dense weights that it stands for."""

import functools
import os
import traceback
from dataclasses import replace
from types import SimpleNamespace

import comfy.cldm.cldm
import comfy.ldm.sam3.sam
import comfy.model_detection
import comfy.model_patcher
import comfy.samplers
import comfy.sd
import folder_paths
import pytest
import torch
from architectures import TINY
from comfy_extras import nodes_model_patch as patches
from full_size import RECOGNISABLE
from safetensors.torch import load_file
from zoo import ZOO

from comfyui_dyno.nodes.engine.binding import engine_of
from comfyui_dyno.nodes.loading.text_encoder_loader import load_text_encoder
from comfyui_dyno.profiling.quality import relative_error
from support import encoders, tiny_clip
from support.llama_cpp import random_like
from support.models import load, lora
from support.stock_nodes import call, inputs_of, noise, side_model, stock_nodes, vae


def one_vit_block(sam3):
    for vit in (module for module in sam3.modules() if isinstance(module, comfy.ldm.sam3.sam.ViTDet)):
        del vit.blocks[1:]


# Their networks have layers of a fixed, large size, and take minutes. DYNO_LARGE_NODES=1 tries them too.
LARGE = {"RTDETR_detect", "SAM3_Detect", "SAM3_VideoTrack", "SDPoseKeypointExtractor"}
SMALL_FLUX = {"hidden_size": 128, "num_heads": 1, "depth": 1, "depth_single_blocks": 1}
NETWORKS = ZOO | {
    "flux": replace(ZOO["flux_kontext"], settings=TINY["flux"].settings | SMALL_FLUX),
    "sdxl": ZOO["sd15"],
    "sdpose": ZOO["lotus"].changed(
        ((1, 4, 8, 6),), (), heatmap_head=True, context_dim=1024, model_channels=640, channel_mult=[1],
        num_res_blocks=[1], transformer_depth=[1], transformer_depth_output=[0, 1], transformer_depth_middle=1,
    ),
    "rt_detr": replace(RECOGNISABLE["rt_detr"], latents=((1, 3),)),
    "sam3": replace(RECOGNISABLE["sam3"], latents=((1, 3),), context=(1, 4, 1024), shrink=one_vit_block),
}  # fmt: skip
ON_NETWORK = {
    "sdxl": "FreeU FreeU_V2 TomePatchModel HyperTile SelfAttentionGuidance PerturbedAttentionGuidance "
    "PatchModelAddDownscale UNetSelfAttentionMultiply UNetCrossAttentionMultiply ModelSamplingDiscrete "
    "ModelSamplingStableCascade ModelSamplingContinuousEDM ModelSamplingContinuousV SDTurboScheduler "
    "HypernetworkLoader DiffControlNetLoader SUPIRApply",
    "flux2": "FluxKVCache",
    "svd": "UNetTemporalAttentionMultiply",
    "chroma_radiance": "ChromaRadianceOptions",
    "qwen_image": "QwenImageDiffsynthControlnet",
    "z_image": "ZImageFunControlnet",
    "anima": "AnimaLLLiteApply",
    "hidream_o1": "HiDreamO1PatchSeamSmoothing ModelNoiseScale",
    "wan": "ContextWindowsManual WanContextWindowsManual WanUni3CControlnetApply ARVideoI2V WanInfiniteTalkToVideo",
    "ltx2": "LTXVReferenceAudio LTXVContextWindows",
    "minimax_h3": "MiniMaxH3SigmaShift",
    "seedvr2": "SeedVR2Conditioning",
    "triposplat": "TripoSplatSamplingPreview",
    "sdpose": "SDPoseKeypointExtractor",
    "rt_detr": "RTDETR_detect",
    "sam3": "SAM3_Detect SAM3_VideoTrack",
}
NETWORK_OF = {node: network for network, names in ON_NETWORK.items() for node in names.split()}
PICTURE = noise(1, 64, 64, 3).sigmoid()


class AnyEncoder(dict):
    """Tokens for whichever encoder a family's node asks about."""

    def __missing__(self, key):
        return next(iter(self.values()))


class Side:
    """The packed models, or the dense ones, and what is wired into a node to try it."""

    def __init__(self, files, packed):
        self.files, self.packed = files, packed
        self.model, self.clip = functools.cache(self._model), functools.cache(self._clip)

    def _model(self, network):
        gguf, dense = self.files.network(network)
        if not self.packed:
            return comfy.sd.load_diffusion_model(str(dense))
        assert engine_of(model := load(gguf)).layers
        return model

    def _clip(self, family):
        gguf, dense, kind = self.files.encoder(family)
        if self.packed:
            clip = load_text_encoder((gguf,), kind)
        else:
            unrounded = {"dtype": torch.float32}
            clip = comfy.sd.load_clip([str(dense)], None, comfy.sd.CLIPType[kind.upper()], unrounded)
        tokenize = clip.tokenizer.tokenize_with_weights
        clip.tokenizer.tokenize_with_weights = lambda *args, **kwargs: AnyEncoder(tokenize(*args, **kwargs))
        return clip

    def run(self, name):
        network = NETWORK_OF.get(name, "flux")
        self.architecture = architecture = NETWORKS[network]
        self.files.detect(architecture)
        self.cfg = 1.0 if name in ("USOStyleReference", "WanInfiniteTalkToVideo") else 2.0  # they take no batch
        takes = {type_ for type_, _, _ in inputs_of(stock_nodes()[name]).values() if isinstance(type_, str)}
        model = self.model(network) if "MODEL" in takes else None
        clip = self.clip("qwen3" if name.startswith("TextGenerate") else "t5") if "CLIP" in takes else None
        self.by_type = {
            "MODEL": model, "CLIP": clip, "CONDITIONING": architecture.conditioning(),
            "LATENT": {"samples": architecture.latent()}, "IMAGE": PICTURE, "VAE": vae(*architecture.latents[0]),
            "SIGMAS": torch.tensor([0.9, 0.5, 0.0]), "SAMPLER": comfy.samplers.sampler_object("euler"),
            "NOISE": call("RandomNoise")[0],
        }  # fmt: skip
        before = set(self.files.written())
        if name == "TorchCompileModel" and not self.packed:
            return [self.effect(model)]
        outputs = call(name, self.by_type, **self.inputs(name, model, clip))
        written = sorted(set(self.files.written()) - before)
        return [*map(self.effect, outputs), *map(load_file, written)]

    def with_lora(self, model, clip):
        return comfy.sd.load_lora_for_models(model, clip, self.files.lora(), 1, 1)

    def inputs(self, name, model, clip):
        """What the defaults cannot give, or would leave without effect."""
        few = {"steps": 2, "width": 64, "height": 64, "length": 5, "lora_name": "lora.safetensors", "max_length": 4}
        given = {key: value for key, value in few.items() if key in inputs_of(stock_nodes()[name])}
        if name.startswith(("ModelMerge", "CLIPMerge")):
            second = self.with_lora(model, clip)[model is None]
            weights = {k: 0.4 for k, (type_, _, _) in inputs_of(stock_nodes()[name]).items() if type_ == "FLOAT"}
            return weights | {"clip2" if clip else "model2": second}
        if name.endswith("AttentionMultiply"):
            return {key: 1.3 for key, (type_, _, _) in inputs_of(stock_nodes()[name]).items() if type_ == "FLOAT"}
        return given | getattr(self, name.replace(".", ""), lambda *_: {})(model, clip)

    def effect(self, value):
        """What a user would get from this output."""
        if isinstance(value, comfy.model_patcher.ModelPatcher):
            return self.architecture.sample(value, steps=2, cfg=self.cfg)
        if isinstance(value, comfy.sd.CLIP):
            return call("CLIPTextEncode", clip=value)[0]
        if isinstance(value, comfy.samplers.CFGGuider):
            return call("SamplerCustomAdvanced", self.by_type, guider=value)[0]
        if isinstance(value, comfy.samplers.Sampler):
            return call("SamplerCustom", self.by_type, sampler=value)[0]
        if isinstance(value, comfy.controlnet.ControlNet):
            return value.control_model.state_dict()
        return value

    def ModelSave(self, model, clip):
        return (
            dict(zip(("model", "clip"), self.with_lora(model, clip), strict=True))
            if clip
            else {"model": self.with_lora(model, None)[0]}
        )

    CheckpointSave = ModelSave

    def CLIPSave(self, model, clip):
        return {"clip": self.with_lora(None, clip)[1]}

    def ImageOnlyCheckpointSave(self, model, clip):
        return {"clip_vision": vae()}

    def LoraSave(self, model, clip):
        tuned = self.with_lora(model, clip)
        (model_diff,) = call("ModelMergeSubtract", model1=tuned[0], model2=model)
        return {"model_diff": model_diff, "text_encoder_diff": tuned[1], "lora_type": "full_diff"}

    def LoraModelLoader(self, model, clip):
        return {"lora": self.files.lora()}

    def TrainLoraNode(self, model, clip):
        torch.manual_seed(0)
        exact = {"training_dtype": "fp32", "lora_dtype": "fp32", "optimizer": "SGD", "learning_rate": 0.1}
        return exact | {"latents": {"samples": noise(1, 16, 8, 8)}, "positive": TINY["flux"].conditioning()}

    def LatentApplyOperationCFG(self, model, clip):
        return {"operation": call("LatentOperationSharpen", sharpen_radius=1)[0]}

    def HypernetworkLoader(self, model, clip):
        return {"hypernetwork_name": "hyper.pt"}

    def DiffControlNetLoader(self, model, clip):
        return {"model": self.with_lora(model, None)[0], "control_net_name": "difference.safetensors"}

    def ModelComputeDtype(self, model, clip):
        return {"dtype": "fp32"}

    def TorchCompileModel(self, model, clip):
        return {"backend": "eager"}

    def SetClipHooks(self, model, clip):
        return {"hooks": call("CreateHookLora", lora_name="lora.safetensors")[0], "apply_to_conds": False}

    def GLIGENTextBoxApply(self, model, clip):
        return {"gligen_textbox_model": None}

    def PhotoMakerEncode(self, model, clip):
        def fuse(id_pixel_values, prompt_embeds, class_tokens_mask):
            return prompt_embeds

        fuse.load_device = "cpu"
        return {"photomaker": fuse}

    def TextEncodeHunyuanVideo_ImageToVideo(self, model, clip):
        return {"clip_vision_output": SimpleNamespace(mm_projected=None)}

    def TextGenerate(self, model, clip):
        return {"sampling_mode": {"sampling_mode": "off"}}

    TextGenerateLTX2Prompt = TextGenerate

    def TextEncodeMageFlowEdit(self, model, clip):
        return {"images": {}}

    TextEncodeBooguEdit = TextEncodeMageFlowEdit

    def DualModelGuider(self, model, clip):
        return {"model_negative": self.with_lora(model, None)[0], "negative": self.architecture.conditioning(2)}

    def PerpNegGuider(self, model, clip):
        return {"negative": self.architecture.conditioning(2), "empty_conditioning": self.architecture.conditioning(3)}

    def LTXVReferenceAudio(self, model, clip):
        return {"reference_audio": {"sample_rate": 44100, "waveform": noise(1, 2, 8)}, "audio_vae": vae(1, 8, 3, 16)}

    def TripoSplatSamplingPreview(self, model, clip):
        decoder = SimpleNamespace(gaussians_per_point=1, gs=SimpleNamespace(model_channels=1))
        return {"vae": SimpleNamespace(first_stage_model=decoder, vae_dtype=torch.float32)}

    def QwenImageDiffsynthControlnet(self, model, clip):
        return {"model_patch": side_model(patches.QwenImageBlockWiseControlNet, num_layers=3, dim=256)}

    def AnimaLLLiteApply(self, model, clip):
        sizes = {f"lllite_conditioning1.{part}.weight": torch.empty(16, 3) for part in ("conv1", "conv3", "proj")}
        module = "lllite_dit_blocks_1_self_attn_q_proj"
        sizes |= {f"{module}.down.weight": torch.empty(8, 256), f"{module}.cond_to_film.weight": torch.empty(16, 16)}
        return {"model_patch": side_model(comfy.ldm.anima.lllite.AnimaLLLite, state_dict=sizes, metadata={})}

    def ZImageFunControlnet(self, model, clip):
        kind = comfy.ldm.lumina.controlnet.ZImage_Control
        return {"model_patch": side_model(kind, dim=256, n_heads=2, n_kv_heads=2, n_control_layers=3), "image": PICTURE}

    def WanUni3CControlnetApply(self, model, clip):
        sizes = dict.fromkeys(("conv_out_dim", "time_embed_dim", "out_proj_dim"), 256)
        small = {"dim": 64, "ffn_dim": 64, "num_heads": 1, "num_layers": 2, "mid_channels": 16}
        return {"model_patch": side_model(comfy.ldm.wan.uni3c.WanUni3CControlnet, **sizes, **small)}

    def SUPIRApply(self, model, clip):
        """SUPIR's own layers fit only a true-size SDXL. These stand-ins join the same tensors."""

        def project(control, *joined, control_scale):
            return torch.cat(joined[::-1], 1) * (1 + control_scale * control.mean())

        patch = side_model(lambda **_: torch.nn.Module())
        patch.model.control_model, patch.model.project_modules = lambda hint, *_: [hint] * 20, [project] * 20
        return {"model_patch": patch, "restore_cfg": 0.0}

    def SAM3_Detect(self, model, clip):
        return {"conditioning": self.architecture.conditioning(), "threshold": 0.0, "refine_iterations": 0}

    def SAM3_VideoTrack(self, model, clip):
        return {"initial_mask": (PICTURE[..., 0] > 0.5).float()}

    def RTDETR_detect(self, model, clip):
        return {"threshold": 0.0, "max_detections": 5}

    def USOStyleReference(self, model, clip):
        sizes = {"siglip_token_nums": 4, "style_token_nums": 2, "siglip_token_dims": 8, "hidden_size": 128}
        states = SimpleNamespace(all_hidden_states=noise(1, 21, 4, 8), penultimate_hidden_states=noise(1, 4, 8))
        return {"model_patch": side_model(patches.SigLIPMultiFeatProjModel, **sizes), "clip_vision_output": states}

    def WanInfiniteTalkToVideo(self, model, clip):
        patch = side_model(patches.MultiTalkModelPatch, intermediate_dim=8, in_dim=256, out_dim=32, num_layers=3)
        for block in patch.model.blocks:
            block.audio_cross_attn.num_heads, block.audio_cross_attn.head_dim = 2, 128
        heard = {"encoded_audio_all_layers": [noise(1, 20, 768)] * 13}
        return {
            "mode": {"mode": "single_speaker"}, "model_patch": patch, "audio_encoder_output_1": heard,
            "start_image": PICTURE,
        }  # fmt: skip


class Files:
    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch = folder, monkeypatch
        self.network, self.encoder, self.lora = map(functools.cache, (self._network, self._encoder, self._lora))
        self._detection = comfy.model_detection.model_config_from_unet
        for kind in ("loras", "hypernetworks", "controlnet"):
            monkeypatch.setitem(folder_paths.folder_names_and_paths, kind, ([str(folder)], {".safetensors", ".pt"}))
        encoders.save(folder / "lora.safetensors", self.lora())
        torch.save({128: [{"0.weight": noise(128, 128) / 20, "0.bias": noise(128)}] * 2}, folder / "hyper.pt")
        encoders.save(folder / "difference.safetensors", self._difference())

    def detect(self, architecture):
        def pinned(tensors, prefix, *args, **kwargs):
            return self._detection(tensors, prefix, *args, **kwargs) if args else architecture.config()

        self.monkeypatch.setattr(comfy.model_detection, "model_config_from_unet", pinned)

    def written(self):
        return self.folder.glob("output/**/*.safetensors")

    def _network(self, network):
        def kind(name, weight):
            return "Q8_0" if weight.ndim == 2 and name.endswith(".weight") and weight.shape[1] % 32 == 0 else "F32"

        gguf = self.folder / f"{network}.gguf"
        dense = encoders.write_gguf(gguf, dict(NETWORKS[network].weights()), kind)
        return gguf, encoders.save(gguf.with_suffix(".safetensors"), dense)

    def _encoder(self, family):
        return tiny_clip.write(self.folder, self.monkeypatch, family)

    def _lora(self):
        tensors = {}
        for network in ("flux", "sdxl"):
            tensors |= lora(dict(NETWORKS[network].weights()), 0.3)
        on_t5 = lora(
            {f"encoder.block.0.layer.1.DenseReluDense.{part}.weight": noise(64, 64) / 8 for part in ("wi_0", "wo")},
            0.3,
            only=bool,
        )
        return tensors | {
            k.replace("diffusion_model.", "text_encoders.t5xxl.transformer."): t for k, t in on_t5.items()
        }

    def _difference(self):
        config = NETWORKS["sdxl"].config().unet_config | {"hint_channels": 3, "operations": comfy.ops.manual_cast}
        del config["out_channels"]
        state = random_like(comfy.cldm.cldm.ControlNet(**config))
        return {f"control_model.{name}": tensor for name, tensor in state.items()} | {"difference": torch.zeros(1)}


def differences(ours, theirs, where=""):
    if getattr(theirs, "is_nested", False):
        ours, theirs = ours.unbind(), theirs.unbind()
    if isinstance(theirs, torch.Tensor):
        if ours.shape != theirs.shape or not theirs.isfinite().all():
            yield f"{where}: {ours.shape} against {theirs.shape}, finite: {theirs.isfinite().all()}"
        elif not (ours.float() - theirs.float()).norm() <= 1e-3 * theirs.float().norm():
            yield f"{where}: {relative_error(ours.float(), theirs.float()):.2%} off"
    elif isinstance(theirs, dict):
        yield from (f"{where}/{key} is on one side only" for key in ours.keys() ^ theirs.keys())
        for key in ours.keys() & theirs.keys():
            yield from differences(ours[key], theirs[key], f"{where}/{key}")
    elif isinstance(theirs, list | tuple):
        for i, pair in enumerate(zip(ours, theirs, strict=True)):
            yield from differences(*pair, f"{where}/{i}")
    elif ours != (pytest.approx(theirs, rel=1e-3) if isinstance(theirs, float) else theirs):
        yield f"{where}: {ours!r:.80} against {theirs!r:.80}"


def faults_of(names, folder, monkeypatch):
    files = Files(folder, monkeypatch)
    dense, packed, faults = Side(files, False), Side(files, True), {}
    for name in names:
        expected = dense.run(name)
        assert expected, name
        try:
            faults[name] = list(differences(packed.run(name), expected))[:3]
        except Exception:
            faults[name] = traceback.format_exc(-2)
    return {name: fault for name, fault in faults.items() if fault}


def test_every_stock_node_gives_the_dense_result(tmp_path, monkeypatch):
    takers = {
        name
        for name, kind in stock_nodes().items()
        if any(type_ in ("MODEL", "CLIP") for type_, _, _ in inputs_of(kind).values())
    }
    assert len(takers) >= 152 and takers > LARGE
    assert faults_of(sorted(takers - LARGE), tmp_path, monkeypatch) == {}


@pytest.mark.skipif(not os.environ.get("DYNO_LARGE_NODES"), reason="takes minutes")
@pytest.mark.parametrize("name", sorted(LARGE))
def test_the_nodes_whose_networks_are_large(tmp_path, monkeypatch, name):
    assert faults_of([name], tmp_path, monkeypatch) == {}


def test_the_nodes_that_read_weights_when_half_of_the_model_is_offloaded(tmp_path, monkeypatch, offloaded):
    assert faults_of(["ModelSave", "CLIPSave", "LoraSave"], tmp_path, monkeypatch) == {}


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_a_control_lora_is_built_from_the_weights_with_their_loras(tmp_path, monkeypatch, request, is_offloaded):
    """It has only differences, which it adds to the UNet's own weights as sampling starts."""
    files, network = Files(tmp_path, monkeypatch), NETWORKS["sdxl"]
    files.detect(network)
    whole = {name.removeprefix("control_model."): tensor for name, tensor in files._difference().items()}
    own = {name: whole[name] for name in whole.keys() - network.shapes().keys() - {"difference"}}
    layer = "input_blocks.1.1.transformer_blocks.0.attn1.to_q"
    own |= {f"{layer}.up": noise(64, 2) / 8, f"{layer}.down": noise(2, 64) / 8}

    def picture(packed):
        control = comfy.controlnet.ControlLora(own).set_cond_hint(PICTURE.movedim(-1, 1))
        model = Side(files, packed).with_lora(Side(files, packed).model("sdxl"), None)[0]
        return network.sample(model, steps=1, positive=[[c, more | {"control": control}] for c, more in positive])

    positive = network.conditioning()
    expected = picture(packed=False)
    if is_offloaded:
        request.getfixturevalue("offloaded")
    assert relative_error(picture(packed=True), expected) < 1e-4
