"""Time and peak memory of a GGUF export, beside llama.cpp's convert_hf_to_gguf.py.

Each time is that of the whole command. The converter reads only `transformers` folders, so the
checkpoints have no peer.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from itertools import islice, product
from pathlib import Path
from statistics import median

from huggingface_hub import snapshot_download

from common import BASE, pretrainer, run, table

ALLOWANCE_MB = 300  # beside the largest tensor
LARGE_VOCABULARY = 151_936  # as in Qwen


def write_large_tokenizer(base: Path, folder: Path) -> None:
    """Extend the tokenizer of `base` with merges of two words each.

    No text reaches them, so the converter still knows this tokenizer by the ids that it gives.
    """
    spec = json.loads((base / "tokenizer.json").read_bytes())
    vocabulary, merges = spec["model"]["vocab"], spec["model"]["merges"]
    words = [token for token in vocabulary if token[0] == "Ġ" and token[1:].isalpha()]
    words = [word for word in words if word[1:].isascii()]
    for first, second in islice(product(words, repeat=2), LARGE_VOCABULARY - len(vocabulary)):
        vocabulary[first + second] = len(vocabulary)
        merges.append(f"{first} {second}")
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    config = json.loads((base / "tokenizer_config.json").read_bytes())
    config["vocab_size"] = len(vocabulary)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def make_large(base: Path, folder: Path, layers: int) -> None:
    """Write a Llama with random weights in bf16. With 14 layers, it has 1B parameters."""
    import torch
    import transformers

    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": LARGE_VOCABULARY}
    config = transformers.LlamaConfig(tie_word_embeddings=True, **sizes)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
    model.to_empty(device="cpu").tie_weights()
    noise = (0.02 * torch.randn(999_983)).bfloat16()  # drawing every weight would take minutes
    for weight in model.parameters():
        for part in weight.data.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)])
    model.save_pretrained(folder)
    write_large_tokenizer(base, folder)


def checkpoint_of(base: Path, out: Path, *overrides: str) -> Path:
    """Train `base` for one step, and return the checkpoint."""
    corpus = out.with_suffix(".txt")
    corpus.write_text("".join(f"Line {n} of a short text.\n" for n in range(100)))
    sizes = ("train.steps=1", "train.batch_size=1", "data.seq_len=16", "optim.name=adamw")
    pretrainer(
        "train", f"model.path={base}", f"data.train={corpus}", f"out={out}", *sizes, *overrides
    )
    return max((out / "checkpoints").glob("step-*"))


def largest_tensor_mb(folder: Path) -> float:
    """Return the size of the largest tensor as it is stored."""
    sizes = []
    for path in folder.glob("model*.safetensors"):
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        sizes += [stop - start for start, stop in (x["data_offsets"] for x in header.values())]
    return max(sizes) / 1e6


def measure(commands: dict[str, list[object]], out: Path, rounds: int) -> dict[str, list[float]]:
    """Run the commands in turns, and return each one's median seconds and highest peak RSS."""
    results: dict[str, list[tuple[float, float]]] = {side: [] for side in commands}
    for side in list(commands) * rounds:
        out.mkdir()
        os.sync()
        started = time.perf_counter()
        peak = run(*commands[side])["peak_mb"]
        results[side].append((time.perf_counter() - started, peak))
        shutil.rmtree(out)
    return {
        side: [median(seconds for seconds, _ in runs), max(peak for _, peak in runs)]
        for side, runs in results.items()
    }


def compare(
    model: Path, kind: str, converter: str | None, out: Path, rounds: int
) -> dict[str, str]:
    file = out / "model.gguf"
    commands = {"ours": ["-m", "pretrainer", "export", model, file, "--quantize", kind, "--json"]}
    if converter:
        commands["peer"] = [converter, model, "--outfile", file, "--outtype", kind]
    results = measure(commands, out, rounds)
    (seconds, peak), peer = results["ours"], results.get("peer")
    return {
        "type": kind,
        "export s": f"{seconds:.1f}",
        "converter s": f"{peer[0]:.1f}" if peer else "",
        "times sooner": f"{peer[0] / seconds:.1f}" if peer else "",
        "export MB": f"{peak:.0f}",
        "allowed MB": f"{largest_tensor_mb(model) + ALLOWANCE_MB:.0f}",
        "converter MB": f"{peer[1]:.0f}" if peer else "",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("converter", help="the path of convert_hf_to_gguf.py in llama.cpp's source")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layers", type=int, default=14, help="of the large model")
    parser.add_argument("--scratch", help="a folder on the disk to measure")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.scratch) as name:
        scratch = Path(name)
        small = Path(snapshot_download(BASE, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
        run(__file__, "make", small, scratch / "large", args.layers)
        models = {
            "SmolLM2-135M": (small, args.converter),
            f"Llama, {args.layers} layers": (scratch / "large", args.converter),
            "SmolLM2, checkpoint": (checkpoint_of(small, scratch / "full"), None),
            "SmolLM2, LoRA": (checkpoint_of(small, scratch / "lora", "model.lora=16"), None),
        }
        rows = [
            {"model": title} | compare(model, kind, converter, scratch / "out", args.rounds)
            for title, (model, converter) in models.items()
            for kind in ("f16", "q8_0")
        ]
    table("GGUF export", rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["make"]:
        make_large(Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]))
    else:
        main()
