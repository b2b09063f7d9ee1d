"""Store samples of every format in tests/frozen/VERSION: python scripts/freeze_formats.py

Each folder holds files that one version of Pretrainer wrote. Its `expected.json` lists commands
that open those files, with their results. The tests run the same commands on every later version.
"""

import argparse
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from contextlib import chdir, redirect_stdout
from itertools import combinations
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import soundfile
import torch
from PIL import Image

import pretrainer
from pretrainer.cli.main import main as command
from pretrainer.core.files import file_digest, write_json
from pretrainer.core.storage import locate
from pretrainer.tokenization.image.vqgan import init_vqgan_weights

FROZEN = Path(__file__).parents[1] / "tests" / "frozen"
SOURCES = Path(__file__).parent / "frozen_sources"
ELSEWHERE = "/elsewhere"  # replaces the path of the folder in which the samples were made
PROBE = [[5, 9, 14, 20, 7, 31]]  # the ids whose logits are stored

# Nothing is left to `auto`, whose choices may change.
STEPS = (
    "train.steps=6 train.batch_size=4 train.precision=fp32 train.device=cpu train.compile=false "
    "optim.lr=0.02 optim.schedule=linear optim.warmup=0 checkpoint.every=100 checkpoint.keep=1"
)
ADAM = f"{STEPS} optim.name=adamw"
SIZES = "model.layers=1 model.width=8 model.dropout=0"
BLOCK = f"{SIZES} model.heads=2 model.ffn_width=16"
VOCAB = "tokenizer.path=sources/words.txt tokenizer.kind=bert"
STORY = "data.train=sources/story.txt data.documents=line data.seq_len=16"
HELD_OUT = f"{STORY} 'data.valid={{path: sources/pairs.tsv, format: text}}'"
MIXTURE = (
    "'data.train=[sources/story.txt, {path: sources/pairs.tsv, format: text}]' "
    "data.documents=line data.seq_len=16"
)
STAGES = (
    "stages=[{until: 0.34, weights: [1, 0], seq_len: 12}, {until: 0.67, weights: [3, 1]}, "
    "{weights: [1, 1], batch_size: 2, seq_len: 8}]"
)
IMAGES = "objective=beit data.train=sources/pictures.tar"
TENCENT_FLAGS = "--vocab_path sources/words.txt --data_processor mlm"

# These runs are stored after step 3. Running the same command again finishes them.
RUNS = {
    "run": f"train {STORY} tokenizer.path=tokenizer model.family=nanochat {BLOCK} {STEPS} "
    "model.tie_embeddings=true model.max_positions=64 optim.name=muon out=run",
    "sharded": f"train {HELD_OUT} {VOCAB} model.family=llama {BLOCK} {ADAM} out=sharded",
    "lora": f"train {HELD_OUT} model.path=llama model.lora=2 {ADAM} out=lora",
    "downloaded": f"train {HELD_OUT} model.path=llama model.lora=2 {ADAM} out=downloaded",
    "staged": f"train {MIXTURE} '{STAGES}' tokenizer.path=tokenizer {BLOCK} {ADAM} out=staged",
}
LADDER = (
    "sweep data.train=scratch/lines.txt data.seq_len=16 tokenizer.path=tokenizer "
    "train.batch_size=4 train.device=cpu checkpoint.export=false validation.every=null "
    "out=scratch/ladder --ladder 3e7,6e7,1.2e8"
)
CURATE = "curate data.train=sources/crawl.txt curate.deduplicate=exact"
# The data that `prepare` makes from these keys is stored in `cache`.
PREPARED = [
    f"{STORY} tokenizer.path=tokenizer",
    f"objective=cls data.train=sources/reviews.tsv data.seq_len=16 {VOCAB}",
    f"objective=classifier data.train=sources/reviews.tsv data.seq_len=16 {VOCAB}",
    f"objective=s2t data.train=sources/tones.tar data.seq_len=16 audio.bins=8 {VOCAB}",
]
# The examples for these keys must never change, or a stored run would resume on other data.
EXAMPLES = [
    *(
        f"objective={name} {STORY} {VOCAB}"
        for name in ("bilm", "mlm", "bert", "albert", "t5", "bart", "gsg")
    ),
    *(
        f"objective={name} data.train=sources/pairs.tsv data.seq_len=24 {VOCAB}"
        for name in ("mt", "prefixlm")
    ),
    "objective=sft objective.template=chatml data.train=sources/chats.jsonl data.seq_len=80 "
    "tokenizer.path=tokenizer",
]


def run(line: str) -> dict[str, Any]:
    """Run a Pretrainer command in this process, and return its JSON result."""
    with redirect_stdout(io.StringIO()) as out:
        status = command([*shlex.split(line), "--json"])
    if status:
        raise RuntimeError(f"pretrainer {line}: {json.loads(out.getvalue())['error']}")
    return json.loads(out.getvalue())


def outcome(line: str, fields: list[str]) -> dict[str, Any]:
    """Run a command and return `fields` of its result, which may include `losses` and `ids`."""
    result = run(line)
    if "losses" in fields:
        metrics = Path(result["model"]).with_name("metrics.jsonl").read_text().splitlines()
        result["losses"] = [x["loss"] for x in map(json.loads, metrics) if "loss" in x]
    if "ids" in fields:
        keys = ("inputs", "decoder_inputs", "labels", "segments", "class")
        result["ids"] = [{key: x[key] for key in keys if key in x} for x in result["examples"]]
    return {field: result[field] for field in fields}


def logits(name: str) -> list[float]:
    """Return the logits at the last position of `PROBE`, as `transformers` computes them."""
    model = pretrainer.load_model("llama" if name == "adapter" else name)
    if name == "adapter":
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, name)
    return model.eval()(torch.tensor(PROBE)).logits[0, -1, :16].tolist()


def _write_tar(path: str, files: dict[str, bytes]) -> None:
    with tarfile.open(path, "w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def _write_sources() -> None:
    shutil.copytree(SOURCES, "sources")
    text = " ".join(path.read_text() for path in SOURCES.iterdir()).lower()
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"<extra_id_{n}>" for n in range(8))]
    words = [*special, ".", *sorted(set(re.findall("[a-z]+", text)))]
    Path("sources/words.txt").write_text("\n".join(words) + "\n", newline="\n")
    images, tones = {}, {}
    for number, word in enumerate(("bell", "gull", "rain", "tide")):
        stripes = np.indices((4, 4, 3)).sum(0) * 37 * (number + 1) % 256
        image, tone = io.BytesIO(), io.BytesIO()
        Image.fromarray(stripes.astype(np.uint8)).save(image, "PNG")
        samples = 0.3 * np.sin(np.arange(800) * 0.2 * (number + 1)) * np.hanning(800)
        soundfile.write(tone, samples, 16000, format="WAV")
        images[f"{word}.png"] = image.getvalue()
        tones |= {f"{word}.wav": tone.getvalue(), f"{word}.txt": f"the {word}".encode()}
    _write_tar("sources/pictures.tar", images)
    _write_tar("sources/tones.tar", tones)
    sizes = {"emb_size": 8, "hidden_size": 8, "feedforward_size": 8, "heads_num": 2}
    write_json(Path("sources/their_config.json"), sizes | {"layers_num": 1})


def _write_crawl(path: str, good_examples: str) -> None:
    """Write pairs of the story's lines among advertisements, and other pairs as good examples."""
    lines = (SOURCES / "story.txt").read_text().splitlines()
    pairs = [f"{first} {second}" for first, second in combinations(lines, 2)]
    offers = [f"Buy cheap pills now, click here and win prize {n} today!" for n in range(30)]
    Path(path).write_text("\n".join(pairs[::3] + offers) + "\n", newline="\n")
    Path(good_examples).write_text("\n".join(pairs[1::3] + pairs[2::3]))


def _write_scaling_law(folder: str) -> None:
    """Run a ladder on sequences of the story's lines, and keep only its fit."""
    lines = (SOURCES / "story.txt").read_text().splitlines()
    Path("scratch/lines.txt").write_text("\n".join(map(" ".join, combinations(lines, 4))))
    Path(folder).mkdir()
    shutil.copy(run(LADDER)["fit"], folder)


def _write_image_tokenizer(path: str) -> None:
    """Write a checkpoint of taming-transformers whose kernels are cut down to one pixel."""
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (16, 4, 4, 3), generator=generator)
    weights = init_vqgan_weights(pixels, 2, 8, 32, generator)
    weights["quantize.embedding.weight"].normal_(generator=generator)
    cut = {name: x[..., :1, :1].clone() if x.ndim == 4 else x for name, x in weights.items()}
    torch.save({"state_dict": cut}, path)  # noqa: TID251


def _write_hf_trainer_run(out: str) -> None:
    import transformers

    rows = [{"input_ids": ids, "labels": ids} for ids in PROBE * 4]
    arguments = transformers.TrainingArguments(
        out, max_steps=6, save_steps=3, learning_rate=0.01, use_cpu=True, report_to=[]
    )
    model, tokenizer = pretrainer.load_model("llama"), pretrainer.load_tokenizer("llama")
    transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer).train()


def _write_samples() -> None:
    """Write every sample into the working folder. Files under `scratch` are temporary."""
    _write_sources()
    run("tokenizer train tokenizer --data sources/story.txt --kind bpe --vocab-size 280")
    run(f"{RUNS['run']} train.stop_at=3")
    run(f"{RUNS['sharded']} train.stop_at=3 parallel.processes=2 parallel.shard=true")
    run("export sharded llama")
    run(f"{RUNS['lora']} train.stop_at=3")
    run("export lora adapter --adapter")
    run(f"{RUNS['staged']} train.stop_at=3")
    run("branch staged branched train.steps=9 train.stop_at=4 --skip 5-6")
    records = [{"text": line} for line in Path("sources/story.txt").read_text().splitlines()]
    keys = f"data.seq_len=16 tokenizer.path=tokenizer {BLOCK} {ADAM} train.stop_at=3 out=notebook"
    pretrainer.train({"data.train": records}, *keys.split())
    remote: Any = locate("memory://samples/run")  # a store keeps the frozen weights elsewhere
    run(f"{RUNS['downloaded']} train.stop_at=3 out={remote}")
    remote.fs.get(remote.path, "downloaded", recursive=True)
    run(f"train objective=mlm {HELD_OUT} {VOCAB} model.family=bert {BLOCK} {ADAM} out=scratch/bert")
    run("export scratch/bert bert")
    run(f"train {HELD_OUT} {VOCAB} model.encoder=lstm {SIZES} {ADAM} out=scratch/lstm")
    run("export scratch/lstm lstm")
    reviews = "data.train=sources/reviews.tsv data.folds=2"
    run(f"finetune classifier model.path=bert {reviews} {ADAM} out=folds")
    _write_image_tokenizer("scratch/vqgan.ckpt")
    run(f"train {IMAGES} image_tokenizer.path=scratch/vqgan.ckpt {BLOCK} {ADAM} out=scratch/beit")
    run("export scratch/beit beit")
    _write_hf_trainer_run("scratch/trainer")
    run("convert scratch/trainer/checkpoint-3 converted --exclude 'rng_state*'")
    corpus = "--corpus_path sources/story.txt --seq_length 16"
    run(f"tencentpretrain preprocess.py {corpus} {TENCENT_FLAGS} --dataset_path dataset.pt")
    _write_crawl("sources/crawl.txt", "scratch/good.txt")
    run(f"{CURATE} curate.good_examples=scratch/good.txt out=curated")
    _write_scaling_law("ladder")
    run(f"prepare {PREPARED[0]} --save saved")
    with patch.dict(os.environ, PRETRAINER_CACHE=os.path.abspath("cache")):
        for keys in PREPARED:
            run(f"prepare {keys}")
    for pattern in ("scratch", "folds/*/checkpoints", "folds/logs", "cache/cache-usage"):
        for folder in list(Path().glob(pattern)):
            shutil.rmtree(folder)
    for pattern in ("*.lock", ".lock", "report.html", "README.md"):
        for file in list(Path().rglob(pattern)):
            file.unlink()


def mend_checksums(folder: Path) -> None:
    """Update each checkpoint's manifest to match its files, after they have been edited."""
    for path in folder.glob("*/checkpoints/*/manifest.json"):
        manifest = json.loads(path.read_text())
        for name, entry in manifest["files"].items():
            if not entry.get("shared"):
                file = path.parent / name
                entry |= {"size": file.stat().st_size, "sha256": file_digest(file)}
        write_json(path, manifest)


def _anonymize(folder: Path) -> None:
    """Remove this machine's paths and its CPU's name from the samples."""

    def replace_paths(content: bytes) -> bytes:
        return content.replace(folder.as_posix().encode(), ELSEWHERE.encode())

    for path in folder.rglob("*"):
        if path.suffix in (".json", ".jsonl", ".yaml"):
            path.write_bytes(replace_paths(path.read_bytes()))
    for path in folder.rglob("run.json"):
        write_json(path, json.loads(path.read_text()) | {"device": "Another CPU"})
    with zipfile.ZipFile(folder / "dataset.pt") as archive:
        members = [(entry, archive.read(entry)) for entry in archive.infolist()]
    with zipfile.ZipFile(folder / "dataset.pt", "w") as archive:
        for entry, content in members:
            archive.writestr(entry, replace_paths(content))
    mend_checksums(folder)


def _checks() -> dict[str, dict[str, list[str]]]:
    """Return groups of commands with the fields to store. Each group runs in a fresh copy."""
    resumed = ["resumed_from", "step", "tokens", "losses"]
    story = "--data sources/story.txt"
    pretrain_flags = "--config_path sources/their_config.json --total_steps 2 --batch_size 2"
    return {
        **{name: {line: [*resumed, "valid"]} for name, line in RUNS.items()},
        "moved": {"train run/config.yaml data.train=sources/story.txt": resumed},
        "notebook": {"train notebook": resumed},
        "branched": {f"train branched/config.yaml {MIXTURE}": [*resumed, "valid"]},
        "ladder": {"plan --fit ladder": ["fits"]},
        "converted": {f"train converted {HELD_OUT} train.device=cpu out=taken": resumed},
        "prepared": {f"preview {keys}": ["ids"] for keys in PREPARED},
        "corpora": {
            "preview data.train=saved data.seq_len=16": ["ids"],
            "preview data.train=curated data.seq_len=16 tokenizer.path=tokenizer": ["ids"],
            f"{CURATE} curate.classifier=curated out=scored": ["kept", "removed"],
        },
        "examples": {f"preview {keys} --count 4": ["ids"] for keys in EXAMPLES},
        "models": {
            **{
                f"eval {x} {story} data.documents=line": ["loss"] for x in ("llama", "bert", "lstm")
            },
            "embed lstm 'The tide turns.'": ["embeddings"],
            "eval beit --data sources/pictures.tar": ["loss"],
            "predict folds --data sources/reviews.tsv --top-k 2": ["predictions"],
        },
        "dataset": {
            f"tencentpretrain pretrain.py --dataset_path dataset.pt {TENCENT_FLAGS} "
            f"{pretrain_flags} --output_model_path theirs.bin": ["step", "tokens"]
        },
    }


def _expected(samples: Path) -> dict[str, Any]:
    groups = {}
    for name, lines in _checks().items():
        with chdir(shutil.copytree(samples, samples.with_name(name))):
            groups[name] = {line: outcome(line, fields) for line, fields in lines.items()}
    with chdir(samples):
        return {"commands": groups, "logits": {x: logits(x) for x in ("llama", "adapter")}}


def _is_released(version: str) -> bool:
    tags = ["git", "tag", "--list", version, f"v{version}"]
    return bool(subprocess.run(tags, cwd=SOURCES, capture_output=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    replace_help = "make this version's samples again, if it has not been released"
    parser.add_argument("--replace", action="store_true", help=replace_help)
    replace = parser.parse_args().replace
    out = FROZEN / pretrainer.__version__
    if out.exists() and (not replace or _is_released(out.name)):
        sys.exit(
            f"{out} exists, and a release's samples never change. Raise pretrainer.__version__ "
            "or, if this one is not released yet, add --replace."
        )
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["PRETRAINER_CACHE"] = f"{temporary}/cache"
        samples = Path(temporary).resolve() / "samples"
        samples.mkdir()
        with chdir(samples):
            _write_samples()
        _anonymize(samples)
        text = json.dumps(_expected(samples), indent=1)
        # Put each list of numbers on one line.
        text = re.sub(r"\[[-+\d.e,\s]+\]", lambda match: json.dumps(json.loads(match[0])), text)
        (samples / "expected.json").write_text(text + "\n", newline="\n")
        if out.exists():
            shutil.rmtree(out)
        shutil.copytree(samples, out)
    print(f"Wrote {out}")


if __name__ == "__main__":
    main()
