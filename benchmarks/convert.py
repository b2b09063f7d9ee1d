"""Converting and inspecting a sharded checkpoint, beside `torch.load` and `save_file`."""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from shutil import rmtree
from statistics import median

from common import run, table

WIDTH, FFN_WIDTH, VOCABULARY = 4096, 11008, 32000  # Llama 7B's
SHARD = 1e9


def make(folder: Path, gigabytes: float) -> dict[str, int]:
    """Write layers in bf16 until there are enough. Their bits are random."""
    import torch

    layer = {f"self_attn.{x}_proj": (WIDTH, WIDTH) for x in "qkvo"}
    layer |= {f"mlp.{x}_proj": (FFN_WIDTH, WIDTH) for x in ("gate", "up")}
    layer |= {"mlp.down_proj": (WIDTH, FFN_WIDTH), "input_layernorm": (WIDTH,)}
    shapes = dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCABULARY, WIDTH))
    shapes |= {f"model.layers.{n}.{name}": x for n in range(999) for name, x in layer.items()}
    shards: list[dict[str, tuple[int, ...]]] = []
    total = 0
    for name, shape in shapes.items():
        if total < gigabytes * 1e9:
            shards += [{}] * (total >= SHARD * len(shards))
            shards[-1][f"{name}.weight"], total = shape, total + 2 * torch.Size(shape).numel()
    homes = {}
    for number, shard in enumerate(shards, 1):
        name = f"pytorch_model-{number:05}-of-{len(shards):05}.bin"
        bits = {
            key: torch.empty(shape, dtype=torch.int16).random_() for key, shape in shard.items()
        }
        torch.save({key: x.view(torch.bfloat16) for key, x in bits.items()}, folder / name)
        homes |= dict.fromkeys(shard, name)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    return {"bytes": total, "largest": 2 * VOCABULARY * WIDTH, "shards": len(shards)}


def peer(source: Path, out: Path, way: str) -> dict[str, float]:
    """The clock starts after the imports."""
    import torch
    from safetensors.torch import save_file

    started = time.perf_counter()
    out.mkdir()
    for path in sorted(source.glob("*.bin")):
        target = out / f"{path.stem}.safetensors"
        save_file(torch.load(path, weights_only=True, mmap=way == "mmap"), target)
        if way == "flushed":
            with target.open("rb") as file:
                os.fsync(file.fileno())
    return {"seconds": time.perf_counter() - started}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scratch", help="a folder on the disk to measure")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        source, out = Path(scratch, "source"), Path(scratch, "out")
        source.mkdir()
        made = run(__file__, "make", source, args.gigabytes)
        sides = {
            "torch.load, save_file": [__file__, "peer", source, out, "plain"],
            "torch.load, save_file, fsync": [__file__, "peer", source, out, "flushed"],
            "torch.load(mmap=True), save_file": [__file__, "peer", source, out, "mmap"],
            "pretrainer convert": ["-m", "pretrainer", "convert", source, out, "--json"],
            "pretrainer inspect": ["-m", "pretrainer", "inspect", source, "--json"],
        }
        results: dict[str, list[dict[str, float]]] = {name: [] for name in sides}
        for name in list(sides) * args.rounds:
            rmtree(out, ignore_errors=True)
            os.sync()
            started = time.perf_counter()
            result = run(*sides[name])
            whole = time.perf_counter() - started
            results[name].append({"seconds": whole} | result | {"whole": whole})
    rows = [
        {
            "": name,
            "whole command s": f"{median(x['whole'] for x in rounds):.2f}",
            "range": " to ".join(f"{f(x['whole'] for x in rounds):.2f}" for f in (min, max)),
            "without importing torch": f"{median(x['seconds'] for x in rounds):.2f}",
            "peak MB": f"{max(x['peak_mb'] for x in rounds):,.0f}",
        }
        for name, rounds in results.items()
    ]
    size = f"{made['bytes'] / 1e9:.2f} GB in {made['shards']} shards"
    table(f"{size}; the largest tensor has {made['largest'] / 1e6:.0f} MB", rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["make"]:
        print(json.dumps(make(Path(sys.argv[2]), float(sys.argv[3]))))
    elif sys.argv[1:2] == ["peer"]:
        print(json.dumps(peer(Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4])))
    else:
        main()
