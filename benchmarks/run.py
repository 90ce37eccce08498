"""Speed and memory beside stock ComfyUI, in real servers. docs/benchmarks.md has the method.

  gguf        a Q4_K_M file against bf16, and the Profiler's own cost
  formats     every format and lever (it needs 100 GB on the GPU, and 55 GB for the files)
  video, h3   HunyuanVideo-1.5 in int8, and MiniMax H3 in NVFP4
  cards       a --model on cards of 8, 12 and 16 GiB
  vae         Dyno Fast VAE on the FLUX and Wan VAEs
  attention   one call of a video's attention on each 8-bit and sparse kernel, Dyno's and its peers'
  sparse      8bit and sparse attention in a video --model (wan, video or h3), at 480p and 720p
  speedup     Dyno Speed Up on a --model, against stock and against levers wired by hand
  quantise    Dyno Quantize on a --model: time and main memory
  against     this checkout beside --other ones
  checkpoint  your own --file, on your own GPU
  psnr        what each format does to the demo model's pictures
  table       only print what the parts have left in --results

Each part takes under 8 minutes, times its own baseline, and ends by printing the table.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from paths import ROOT
from table import PSNR_FILE, table

TITLES = {
    "z_image": "Z-Image",
    "klein9b": "FLUX.2 klein-9B",
    "qwen_image": "Qwen-Image",
    "wan": "Wan 14B, 480p, 81 frames",
    "sdxl": "SDXL",
    "video": "HunyuanVideo-1.5",
    "h3": "MiniMax H3, 4 of its 50 blocks",
}


def measure(arguments: argparse.Namespace) -> None:
    import host

    host.enter(["--cpu"])
    import architectures as known
    import attention
    import cards
    import decoding
    import formats
    import making
    import parts
    import speed_up
    from rig import Rig

    h3 = replace(known.MINIMAX_H3, settings=known.MINIMAX_H3.settings | {"num_layers": 4})
    models = {"z_image": known.Z_IMAGE, "klein9b": known.KLEIN_9B, "video": known.HUNYUAN_VIDEO_15, "h3": h3}
    models |= {"qwen_image": known.QWEN_IMAGE, "wan": known.WAN_14B}
    if arguments.part == "sparse":  # a step of a whole model at 720p would take a quarter of a minute
        models["wan"] = replace(models["wan"], settings=models["wan"].settings | {"num_layers": 8})
        models["video"] = replace(models["video"], settings=models["video"].settings | {"depth": 8})
    models["sdxl"] = known.SDXL
    if arguments.tiny:
        models = {
            name: known.TINY[{"video": "hunyuan_video", "h3": "minimax_h3", "wan": "wan"}.get(name, "flux2")]
            for name in models
        }
    part, name = arguments.part, arguments.part if arguments.part in models else arguments.model
    architecture = models[name]
    latents = (tuple(arguments.latent),) if arguments.latent else architecture.latents
    rig = Rig(
        replace(architecture, latents=latents, context=tuple(arguments.context or architecture.context)),
        arguments.peer,
        arguments.scratch,
    )
    try:
        if part == "formats":
            formats.Formats(rig, arguments.phases or formats.PHASES, arguments.rounds).run()
        elif part == "cards":
            other = next(iter(arguments.other), None)
            cards.cards(rig, name, sorted(arguments.cards), arguments.only, other, arguments.results)
        elif part == "vae":
            decoding.vae(rig, arguments.tiny)
        elif part == "attention":
            attention.one_call(rig, arguments.tiny)
        elif part == "sparse":
            attention.steps(rig, name, arguments.tiny)
        elif part == "speedup":
            speed_up.speed_up(rig, name, arguments.card)
        elif part == "quantise":
            making.quantise(rig, name, arguments.card, arguments.tiny)
        elif part == "against":
            parts.against(rig, arguments.other)
        elif part == "checkpoint":
            parts.checkpoint(rig, arguments.file, arguments.dense)
        else:
            getattr(parts, part)(rig)
    finally:
        rig.close()
        title = arguments.file.name if part == "checkpoint" else TITLES[name] + ", GGUF alone" * (part == "gguf")
        title = {"vae": "VAEs", "attention": "One attention call", "sparse": attention.TITLES.get(name)}.get(
            part, title
        )
        title += f", on {arguments.card} GiB" if arguments.card and part != "vae" else ""
        content = {"title": title + " (tiny stand-in)" * arguments.tiny, "machine": rig.machine}
        path = arguments.results / f"{part}-{name}{f'-{arguments.card}' if arguments.card else ''}.json"
        earlier = json.loads(path.read_text()) if arguments.phases and path.exists() else {}
        kept = earlier["results"] if content.items() <= earlier.items() else {}  # the other phases, from this machine
        path.write_text(json.dumps(content | {"results": kept | rig.results}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "part",
        choices=[
            "gguf",
            "formats",
            "video",
            "h3",
            "cards",
            "vae",
            "attention",
            "sparse",
            "speedup",
            "quantise",
            "against",
            "checkpoint",
            "psnr",
            "table",
        ],
    )
    parser.add_argument("--model", choices=TITLES, default="z_image", help="for checkpoint, it gives the input sizes")
    parser.add_argument("--phases", nargs="+", help="only these of the phases in formats.py")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N", help="turns, in formats")
    parser.add_argument("--cards", type=int, nargs="+", default=[8, 12, 16], metavar="GIB", help="their sizes")
    parser.add_argument(
        "--card", type=int, default=0, metavar="GIB", help="in speedup and quantise: a small card's size"
    )
    parser.add_argument("--only", nargs="+", default=[], help="in cards: dyno, uncompiled, stock, peer or other")
    parser.add_argument("--other", type=Path, nargs="+", default=[], metavar="DIR", help="other checkouts of Dyno")
    parser.add_argument("--file", type=Path, help="your checkpoint")
    parser.add_argument("--dense", type=Path, help="its unquantised original, as the baseline")
    parser.add_argument(
        "--context", type=int, nargs=3, metavar="N", help="another model's text embedding, such as 1 512 4096"
    )
    parser.add_argument("--latent", type=int, nargs="+", metavar="N", help="another latent, such as 1 16 128 128")
    parser.add_argument("--peer", type=Path, help="the folder of an installed ComfyUI-GGUF")
    parser.add_argument("--scratch", type=Path, help="where to write the models, best a RAM disk")
    parser.add_argument("--results", type=Path, default=ROOT / ".dev" / "benchmarks", help="where every figure is kept")
    parser.add_argument("--tiny", action="store_true", help="try the benchmark itself, on tiny models")
    arguments = parser.parse_args()
    if arguments.part == "checkpoint" and not (arguments.file and arguments.file.is_file()):
        parser.error("checkpoint needs --file, with the path of a model file")
    if arguments.part == "sparse" and arguments.model not in ("wan", "video", "h3"):
        parser.error("sparse needs --model wan, video or h3")
    arguments.results.mkdir(parents=True, exist_ok=True)
    if arguments.part == "psnr":
        subprocess.run(
            [
                sys.executable,
                Path(__file__).with_name("quality.py"),
                "formats",
                "--json",
                arguments.results / PSNR_FILE,
            ],
            check=True,
        )
    elif arguments.part != "table":
        measure(arguments)
    print(f"\n{table(arguments.results)}")


if __name__ == "__main__":
    main()
