"""A tiny instance of each network that an official template samples with, and a few more. Call `host.enter` first.

Each is the host's own class, and its conditioning carries what the network's own nodes would add.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import comfy.ldm.anima.model
import comfy.ldm.audio.embedders
import comfy.ldm.wan.model_animate
import comfy.ops
import torch
from architectures import TINY, Architecture, Draw, Shape
from torch import Tensor

Hints = Callable[[Draw], dict[str, Any]]
TEXT = (1, 12, 256)
PICTURE = (1, 16, 8, 8)
FRAME = (1, 16, 1, 8, 8)
VIDEO = (1, 16, 2, 8, 8)
PACKED_PICTURE = (1, 128, 4, 4)  # FLUX.2's latent
PIXELS = (1, 3, 64, 64)


def _no_hints(draw: Draw) -> dict[str, Any]:
    return {}


def _new(
    title: str, kind: str, latent: Shape, context: Shape, hints: Hints = _no_hints, **settings: Any
) -> Architecture:
    return Architecture(kind, settings, (latent,), context, title=title, hints=hints)


def _like(base: Architecture, title: str, kind: str = "", hints: Hints | None = None, **settings: Any) -> Architecture:
    return replace(
        base, title=title, kind=kind or base.kind, hints=hints or base.hints, settings=base.settings | settings
    )


def _reference(shape: Shape) -> Hints:
    return lambda draw: {"reference_latents": [draw(*shape)]}


def _start_image(shape: Shape) -> Hints:
    return lambda draw: {"concat_latent_image": draw(*shape)}


def _tokens(draw: Draw, *sizes: int) -> Tensor:
    return (draw(*sizes).abs() * 100).long() + 1


def _seen(draw: Draw, width: int = 1280) -> Any:
    """A CLIP Vision output."""
    states = draw(1, 5, width)
    return SimpleNamespace(penultimate_hidden_states=states, last_hidden_state=states)


def _operations(network: Any) -> dict[str, Any]:
    """For a part that is built again, with the kind of linear layer that the rest of the network has."""
    weight = next(network.parameters())
    linear = next(type(module) for module in network.modules() if hasattr(module, "in_features"))
    operations = type("Operations", (comfy.ops.disable_weight_init,), {"Linear": linear})
    return {"dtype": weight.dtype, "device": weight.device, "operations": operations}


def _unets() -> dict[str, Architecture]:
    sdxl = _like(
        TINY["sdxl"], "SDXL", transformer_depth=[0, 3], transformer_depth_middle=3,
        transformer_depth_output=[0, 0, 3, 3],
    )  # fmt: skip
    one_deep = {"transformer_depth": [1, 1], "transformer_depth_middle": 1, "transformer_depth_output": [1] * 4}
    small = replace(sdxl, settings=sdxl.settings | one_deep)
    svd = _like(
        small, "Stable Video Diffusion", "SVD_img2vid", _start_image((1, 4, 8, 8)), in_channels=8, adm_in_channels=768,
        extra_ff_mix_layer=True, use_spatial_context=True, merge_strategy="learned_with_images", merge_factor=0.0,
        video_kernel_size=[3, 1, 1], use_temporal_resblock=True, use_temporal_attention=True,
    )  # fmt: skip
    return {
        "sd15": _like(small, "SD 1.5", "SD15", num_classes=None, adm_in_channels=None, use_linear_in_transformer=False),
        "sdxl": sdxl,
        "sdxl_refiner": _like(sdxl, "SDXL Refiner", "SDXLRefiner", adm_in_channels=2560),
        "lotus": _like(small, "Lotus Depth", "LotusD", adm_in_channels=4),
        "svd": replace(svd, latents=((2, 4, 8, 8),), context=(1, 1, 128)),
        "cascade_c": _new(
            "Stable Cascade C", "Stable_Cascade_C", PICTURE, (1, 12, 128), lambda draw: {"pooled_output": draw(1, 128)},
            stable_cascade_stage="c", c_cond=64, c_hidden=[64, 64], nhead=[2, 2], blocks=[[1, 3], [3, 1]],
            c_clip_text=128, c_clip_text_pooled=128,
        ),
        "cascade_b": _new(
            "Stable Cascade B", "Stable_Cascade_B", (1, 4, 16, 16), (1, 12, 128),
            lambda draw: {"pooled_output": draw(1, 128), "stable_cascade_prior": draw(1, 16, 2, 2)},
            stable_cascade_stage="b", c_cond=64, c_hidden=[32, 64], nhead=[-1, 2], blocks=[[1, 3], [3, 1]],
            block_repeat=[[1, 1], [2, 1]], level_config=["CT", "CTA"], c_clip=128, dropout=[0, 0],
        ),
    }  # fmt: skip


def _flux_family() -> dict[str, Architecture]:
    flux = _like(TINY["flux"], "FLUX.1", depth=3, depth_single_blocks=3)
    unguided = _like(flux, "", "FluxSchnell", guidance_embed=False)
    chroma = _like(
        flux, "Chroma", "Chroma", image_model="chroma", in_channels=64, out_channels=64, in_dim=64, out_dim=256,
        hidden_dim=128, n_layers=2, vec_in_dim=None,
    )  # fmt: skip
    del chroma.settings["guidance_embed"]
    radiance = _like(
        chroma, "Chroma Radiance", "ChromaRadiance", image_model="chroma_radiance", in_channels=3, out_channels=3,
        patch_size=16, nerf_hidden_size=16, nerf_mlp_ratio=2, nerf_depth=2, nerf_max_freqs=4, nerf_tile_size=512,
        nerf_final_head_type="conv", nerf_embedder_dtype=torch.float32, use_x0=True, use_sequential_txt_ids=False,
    )  # fmt: skip
    longcat = _like(
        unguided, "LongCat-Image", "LongCatImage", _reference(PICTURE), vec_in_dim=None, context_in_dim=3584,
        txt_ids_dims=[1, 2],
    )  # fmt: skip
    return {
        "flux": flux,
        "flux_schnell": _like(unguided, "FLUX.1 schnell"),
        "flux_kontext": _like(flux, "FLUX.1 Kontext", hints=_reference(PICTURE)),
        "flux_canny": _like(flux, "FLUX.1 Canny", hints=_start_image(PICTURE), in_channels=32),
        "flux_fill": _like(flux, "FLUX.1 Fill", "FluxInpaint", _start_image(PICTURE), in_channels=96),
        "flux2": _like(
            TINY["flux2"], "FLUX.2", hints=_reference(PACKED_PICTURE), depth=3, depth_single_blocks=3,
            default_ref_method="index", ref_index_scale=10.0,
        ),
        "ovis": _like(unguided, "Ovis-Image", yak_mlp=True, txt_norm=True, txt_ids_dims=[1, 2], vec_in_dim=None),
        "longcat": replace(longcat, context=(1, 12, 3584)),
        "chroma": chroma,
        "chroma_radiance": replace(radiance, latents=(PIXELS,)),
    }  # fmt: skip


def _small_face_encoder(network: Any) -> None:
    """The real one takes 512 x 512 faces and costs more than the whole tiny network. This one takes 4 x 4."""
    animate, options = comfy.ldm.wan.model_animate, _operations(network)
    network.motion_encoder.enc.net_app.convs = torch.nn.ModuleList(
        [animate.ConvLayer(3, 32, 1, **options), animate.EqualConv2d(32, 512, 4, padding=0, bias=False, **options)]
    )
    for layer in network.motion_encoder.modules():
        if isinstance(layer, animate.EqualConv2d | animate.EqualLinear):
            layer.scale = 1.0  # our random weights are scaled by their fan-in already


def _small_audio_projection(network: Any) -> None:
    network.audio_proj = type(network.audio_proj)(8, 5, 16, 32, 1536, 16, **_operations(network))


def _wan_family() -> dict[str, Architecture]:
    wan = _like(TINY["wan"], "Wan text to video")

    def image(draw: Draw) -> dict[str, Any]:
        return {"concat_latent_image": draw(*VIDEO), "clip_vision_output": _seen(draw)}

    def camera(draw: Draw) -> dict[str, Any]:
        return {"concat_latent_image": draw(*VIDEO), "camera_conditions": draw(1, 24, 2, 64, 64)}

    def scail(draw: Draw) -> dict[str, Any]:
        return {
            "clip_vision_output": _seen(draw), "reference_latents": [draw(*FRAME)],
            "pose_video_latent": draw(1, 16, 2, 4, 4), "driving_mask_28ch": draw(1, 2, 28, 4, 4),
            "ref_mask_28ch": draw(1, 3, 28, 8, 8),
        }  # fmt: skip

    animate = _like(
        wan, "Wan Animate", "WAN22_Animate",
        lambda draw: image(draw) | {"pose_video_latent": draw(*FRAME), "face_video_pixels": draw(1, 3, 4, 4, 4)},
        model_type="animate", in_dim=36, dim=128, num_heads=1, num_layers=10,  # the face goes in every fifth block
    )  # fmt: skip
    humo = _like(
        wan, "Wan HuMo", "WAN21_HuMo",
        lambda draw: {"audio_embed": draw(1, 2, 8, 5, 16), "reference_latents": [draw(*FRAME)]},
        model_type="humo", in_dim=36,
    )  # fmt: skip
    return {
        "wan": wan,
        "wan_i2v": _like(wan, "Wan 2.1 image to video", "WAN21_I2V", image, model_type="i2v", in_dim=36),
        "wan22_i2v": _like(wan, "Wan 2.2 image to video", hints=_start_image(VIDEO), in_dim=36),
        "wan22_5b": replace(_like(wan, "Wan 2.2 5B", "WAN22_T2V", in_dim=48, out_dim=48), latents=((1, 48, 2, 8, 8),)),
        "wan_control": _like(
            wan, "Wan 2.1 Fun Control", "WAN21_FunControl2V",
            lambda draw: image(draw) | {"concat_latent_image": draw(1, 32, 2, 8, 8)}, model_type="i2v", in_dim=48,
        ),
        "wan22_control": _like(
            wan, "Wan 2.2 Fun Control", in_dim=52, in_dim_ref_conv=16,
            hints=lambda draw: {"concat_latent_image": draw(1, 32, 2, 8, 8), "reference_latents": [draw(*FRAME)]},
        ),
        "wan_camera": _like(
            wan, "Wan 2.1 Fun Camera", "WAN21_Camera", lambda draw: image(draw) | camera(draw), model_type="camera",
            in_dim=32,
        ),
        "wan22_camera": _like(wan, "Wan 2.2 Fun Camera", "WAN22_Camera", camera, model_type="camera_2.2", in_dim=36),
        "wan_bernini": _like(wan, "Wan Bernini", hints=lambda draw: {"context_latents": [draw(*VIDEO)]}),
        "wan_vace": _like(
            wan, "Wan VACE", "WAN21_Vace",
            lambda draw: {"vace_frames": [draw(1, 32, 2, 8, 8)], "vace_mask": [draw(1, 64, 2, 8, 8)]},
            model_type="vace", num_layers=4, vace_layers=2, vace_in_dim=96,  # hints go in after blocks 0 and 2
        ),
        "wan_s2v": _like(
            wan, "Wan S2V", "WAN22_S2V",
            lambda draw: {
                "audio_embed": draw(1, 25, 64, 8), "reference_latents": [draw(*FRAME)], "control_video": draw(*VIDEO),
            },
            model_type="s2v", audio_dim=64, audio_inject_layers=[0, 1],
        ),
        "wan_animate": replace(animate, shrink=_small_face_encoder),
        "wan_humo": replace(humo, shrink=_small_audio_projection),
        "wan_scail2": _like(wan, "Wan SCAIL-2", "WAN21_SCAIL2", scail, model_type="scail2", in_dim=20),
        "wan_dancer": _like(
            wan, "Wan Dancer", "WAN22_WanDancer",
            lambda draw: image(draw) | {"audio_embed": draw(1, 8, 35), "clip_vision_output_ref": _seen(draw)},
            model_type="wandancer", in_dim=36, audio_inject_layers=[0, 1],
        ),
        "wan_causal": _like(wan, "Wan Causal Forcing", "WAN21_CausalAR_T2V"),
    }  # fmt: skip


def _video() -> dict[str, Architecture]:
    clip = (1, 32, 2, 4, 4)
    hunyuan15 = _like(
        TINY["hunyuan_video"], "HunyuanVideo 1.5",
        hints=lambda draw: {"concat_latent_image": draw(*clip), "clip_vision_output": _seen(draw, 1152)},
    )  # fmt: skip
    hunyuan = _like(
        hunyuan15, "HunyuanVideo", "HunyuanVideo", _no_hints, in_channels=16, out_channels=16, patch_size=[1, 2, 2],
        vec_in_dim=768, depth_single_blocks=3, guidance_embed=True, use_cond_type_embedding=False, vision_in_dim=None,
        meanflow_sum=False,
    )  # fmt: skip
    ltx = _new(
        "LTX-Video", "LTXV", (1, 128, 2, 4, 4), TEXT, lambda draw: {"attention_mask": torch.ones(TEXT[:2]).long()},
        image_model="ltxv", num_layers=3, num_attention_heads=4,
        attention_head_dim=64, cross_attention_dim=256, caption_channels=256,
    )  # fmt: skip
    ltx2 = _like(
        ltx, "LTX-2", "LTXAV", _no_hints, image_model="ltxav", audio_num_attention_heads=4, audio_attention_head_dim=32,
        audio_cross_attention_dim=128, connector_num_attention_heads=2, connector_num_layers=1, rope_type="split",
        use_middle_indices_grid=True, causal_temporal_positioning=True,
    )  # fmt: skip
    ltx2 = replace(ltx2, latents=((1, 128, 2, 4, 4), (1, 8, 6, 16)), context=(1, 12, 512))
    ltx23 = _like(
        ltx2, "LTX-2.3", apply_gated_attention=True, cross_attention_adaln=True, caption_proj_before_connector=True,
        caption_projection_first_linear=False, audio_connector_num_attention_heads=1,
    )  # fmt: skip
    kandinsky = _new(
        "Kandinsky 5 video", "Kandinsky5", VIDEO, TEXT, image_model="kandinsky5", model_dim=256, ff_dim=512,
        time_dim=64, in_text_dim=256, num_text_blocks=2, num_visual_blocks=3,
    )  # fmt: skip
    return {
        "hunyuan_video": replace(hunyuan, latents=(VIDEO,)),
        "hunyuan_video15": hunyuan15,
        "hunyuan_video15_sr": _like(
            hunyuan15, "HunyuanVideo 1.5 super-resolution", "HunyuanVideo15_SR_Distilled",
            _start_image((1, 66, 2, 4, 4)), in_channels=98, meanflow=True,
        ),
        "ltxv": ltx,
        "ltx2": ltx2,
        "ltx23": replace(ltx23, context=(1, 12, 384)),
        "minimax_h3": _like(TINY["minimax_h3"], "MiniMax H3"),
        "kandinsky5": kandinsky,
        "kandinsky5_image": replace(
            _like(kandinsky, "Kandinsky 5 image", "Kandinsky5Image", visual_embed_dim=64), latents=(PICTURE,)
        ),
        "void": _new(
            "VOID (CogVideoX)", "CogVideoX_Inpaint", VIDEO, TEXT, _start_image((1, 32, 2, 8, 8)),
            image_model="cogvideox", num_attention_heads=4, attention_head_dim=64, in_channels=48, time_embed_dim=64,
            text_embed_dim=256, num_layers=3, patch_size=2, patch_size_t=2, use_rotary_positional_embeddings=True,
        ),
        "seedvr2": _new(
            "SeedVR2", "SeedVR2", VIDEO, TEXT, lambda draw: {"condition": draw(1, 17, 2, 8, 8)}, image_model="seedvr2",
            vid_dim=256, heads=2, txt_in_dim=256, num_layers=4, mm_layers=2, norm_eps=1e-5, mlp_type="swiglu",
            vid_out_norm=True,
        ),
    }  # fmt: skip


def _small_text_adapter(network: Any) -> None:
    network.llm_adapter = comfy.ldm.anima.model.LLMAdapter(64, 64, 64, 1, 2, **_operations(network))


def _pictures() -> dict[str, Architecture]:
    qwen = _like(TINY["qwen_image"], "Qwen-Image")
    lumina = _like(
        TINY["z_image"], "Lumina 2", "Lumina2", dim=192, n_kv_heads=1, axes_dims=[32, 32, 32], z_image_modulation=False,
        time_scale=1.0, pad_tokens_multiple=None,
    )  # fmt: skip
    omnigen = _new(
        "OmniGen2", "Omnigen2", PICTURE, TEXT,
        lambda draw: {"reference_latents": [draw(*PICTURE)], "attention_mask": torch.ones(TEXT[:2]).long()},
        image_model="omnigen2", hidden_size=192, num_layers=3, num_attention_heads=2, num_kv_heads=1,
        axes_dim_rope=[32, 32, 32], timestep_scale=1000.0,
    )  # fmt: skip
    pixeldit = _new(
        "PixelDiT", "PixelDiTT2I", PIXELS, TEXT, image_model="pixeldit_t2i", num_groups=4, hidden_size=256,
        pixel_hidden_size=4, pixel_attn_hidden_size=64, pixel_num_groups=2, patch_depth=3, txt_embed_dim=256,
    )  # fmt: skip
    anima = _new(
        "Anima", "Anima", FRAME, (1, 12, 64),
        lambda draw: {"t5xxl_ids": _tokens(draw, 12), "t5xxl_weights": torch.ones(12)}, image_model="anima",
        max_img_h=240, max_img_w=240, max_frames=128, in_channels=16, out_channels=16, patch_spatial=2,
        patch_temporal=1, model_channels=256, num_blocks=3, num_heads=2, crossattn_emb_channels=64,
        pos_emb_cls="rope3d", pos_emb_learnable=True, use_adaln_lora=True, adaln_lora_dim=32,
        rope_enable_fps_modulation=False,
    )  # fmt: skip
    return {
        "sd3": _new(
            "SD 3.5", "SD3", PICTURE, TEXT, in_channels=16, out_channels=16, patch_size=2, depth=4, input_size=None,
            adm_in_channels=768, num_patches=64, pos_embed_max_size=8, qk_norm="rms", pos_embed_scaling_factor=None,
            context_embedder_config={"target": "torch.nn.Linear", "params": {"in_features": 256, "out_features": 256}},
        ),
        "z_image": _like(TINY["z_image"], "Z-Image"),
        "lumina2": lumina,
        "newbie": _like(lumina, "NewBie Image", clip_text_dim=768),
        "qwen_image": qwen,
        "qwen_image_edit": _like(
            qwen, "Qwen-Image-Edit", hints=_reference(FRAME), default_ref_method="index_timestep_zero"
        ),
        "qwen_image_layered": replace(
            _like(
                qwen, "Qwen-Image-Layered", hints=_reference(FRAME), use_additional_t_cond=True,
                default_ref_method="negative_index",
            ),
            latents=(VIDEO,),
        ),
        "mage_flow": _new(
            "Mage-Flow", "MageFlow", PACKED_PICTURE, (1, 12, 2560), _reference(PACKED_PICTURE), image_model="mage_flow",
            num_layers=3, num_attention_heads=2,
        ),
        "krea2": _new(
            "Krea 2", "Krea2", FRAME, (1, 12, 2 * 128),
            lambda draw: {"reference_latents": [draw(*FRAME)], "reference_latents_method": "index_timestep_zero"},
            image_model="krea2", features=256, heads=2, kvheads=1, layers=3, txtdim=128, txtlayers=2, txtheads=1,
            txtkvheads=1,
        ),
        "hidream": _new(
            "HiDream-I1 and E1", "HiDream", PICTURE, (1, 12, 64),
            lambda draw: {"conditioning_llama3": draw(1, 6, 12, 64), "concat_latent_image": draw(*PICTURE)},
            image_model="hidream", patch_size=2, in_channels=16, out_channels=16, num_layers=3, num_single_layers=3,
            num_attention_heads=1, caption_channels=[64, 64], text_emb_dim=768, axes_dims_rope=[64, 32, 32],
            llama_layers=list(range(6)),
        ),
        "hidream_o1": _new(
            "HiDream-O1", "HiDreamO1", PIXELS, (1, 1, 1),
            lambda draw: {"text_input_ids": torch.cat([_tokens(draw, 1, 11), torch.tensor([[151673]])], 1)},  # the time
            image_model="hidream_o1",
            text_config_overrides={
                "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 2,
                "num_key_value_heads": 1,
            },
            vision_config_overrides={"hidden_size": 32, "num_heads": 2, "intermediate_size": 32, "depth": 1},
        ),
        "omnigen2": _like(omnigen, "OmniGen2", text_feat_dim=256),
        "boogu": _like(
            omnigen, "Boogu-Image", "Boogu", image_model="boogu", num_double_stream_layers=3, instruction_feat_dim=256
        ),
        "anima": replace(anima, shrink=_small_text_adapter),
        "ernie": _new(
            "ERNIE-Image", "ErnieImage", PACKED_PICTURE, TEXT, image_model="ernie", hidden_size=256,
            num_attention_heads=2, num_layers=3, ffn_hidden_size=512, text_in_dim=256,
        ),
        "ideogram4": _new(
            "Ideogram 4", "Ideogram4", PACKED_PICTURE, TEXT, image_model="ideogram4", num_layers=3,
            num_attention_heads=1, intermediate_size=512, adaln_dim=64, llm_features_dim=256,
        ),
        "joyimage": _new(
            "JoyAI-Image-Edit", "JoyImage", FRAME, (1, 12, 4096), _reference(FRAME), image_model="joyimage",
            hidden_size=256, num_attention_heads=2, num_layers=3,
        ),
        "lens": _new(
            "Lens", "Lens", PACKED_PICTURE, TEXT, image_model="lens", num_layers=3, num_attention_heads=4,
            enc_hidden_dim=64,
        ),
        "pixeldit": pixeldit,
        "pid": _like(
            pixeldit, "PiD", "PiD", lambda draw: {"lq_latent": draw(1, 16, 2, 2), "degrade_sigma": torch.zeros(1)},
            image_model="pid", lq_hidden_dim=32, lq_num_res_blocks=1,
        ),
    }  # fmt: skip


def _length_embedders(*names: str, features: str = "learned") -> Callable[[], dict[str, Tensor]]:
    def weights() -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(0)
        embedder = comfy.ldm.audio.embedders.NumberConditioner(768, fourier_features_type=features)
        return {
            f"conditioner.conditioners.{name}.{key}": torch.randn(tensor.shape, generator=generator) * 0.05
            for name in names
            for key, tensor in embedder.state_dict().items()
        }

    return weights


def _no_lyric_layers(network: Any) -> None:
    """They have their true width, and one would outweigh the tiny network's own blocks."""
    del network.lyric_encoder.encoders[:]


def _sound_and_shapes() -> dict[str, Architecture]:
    stable_audio = _new(
        "Stable Audio Open", "StableAudio", (1, 64, 16), (1, 12, 768), audio_model="dit1.0", embed_dim=256, depth=3,
        num_heads=4, project_cond_tokens=True,
    )  # fmt: skip
    stable_audio3 = _like(
        stable_audio, "Stable Audio 3", "StableAudio3", io_channels=256, global_cond_dim=768, local_add_cond_dim=257,
        global_cond_shared_embed=True, global_cond_type="adaLN", timestep_features_type="expo", norm_type="rms_norm",
        attn_kwargs={"qk_norm": "rms", "differential": True}, num_memory_tokens=4,
    )  # fmt: skip
    ace = _new(
        "ACE-Step", "ACEStep", (1, 8, 16, 16), (1, 12, 768), lambda draw: {"conditioning_lyrics": _tokens(draw, 1, 6)},
        audio_model="ace", num_layers=3, num_attention_heads=2, attention_head_dim=128, mlp_ratio=2.5,
        lyric_encoder_vocab_size=1024, max_position=256,
    )  # fmt: skip
    splat = _new(
        "TripoSplat", "TripoSplat", (), TEXT, _reference((1, 128, 2, 2)), image_model="triposplat", q_token_length=16,
        model_channels=256, cond_channels=256, num_blocks=3,
    )  # fmt: skip
    return {
        "stable_audio": replace(stable_audio, beside=_length_embedders("seconds_start", "seconds_total")),
        "stable_audio3": replace(
            stable_audio3, latents=((1, 256, 16),), beside=_length_embedders("seconds_total", features="expo")
        ),
        "ace_step": replace(ace, shrink=_no_lyric_layers),
        "ace_step15": _new(
            "ACE-Step 1.5", "ACEStep15", (1, 64, 20), TEXT, lambda draw: {"conditioning_lyrics": draw(1, 6, 256)},
            audio_model="ace1.5", hidden_size=256, text_hidden_dim=256, num_dit_layers=3, num_lyric_layers=1,
            num_timbre_layers=1, num_tokenizer_layers=1, num_heads=2, num_kv_heads=1, intermediate_size=512,
            encoder_hidden_size=128, encoder_intermediate_size=256, encoder_num_heads=1, fsq_dim=128,
        ),
        "hunyuan3d2": _new(
            "Hunyuan3D 2", "Hunyuan3Dv2", (1, 64, 16), TEXT, image_model="hunyuan3d2", context_in_dim=256,
            hidden_size=256, depth=3, depth_single_blocks=3,
        ),
        "hunyuan3d21": _new(
            "Hunyuan3D 2.1", "Hunyuan3Dv2_1", (1, 64, 16), (1, 12, 1024), image_model="hunyuan3d2_1", hidden_size=128,
            depth=5, num_moe_layers=2, guidance_cond_proj_dim=None,
        ),
        "triposplat": replace(splat, latents=((1, 16, 16), (1, 1, 5))),
    }  # fmt: skip


ZOO = _unets() | _flux_family() | _pictures() | _wan_family() | _video() | _sound_and_shapes()
