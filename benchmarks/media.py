"""What each objective on images and speech learns with its defaults, beside chance."""

import argparse
import json
import os
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from common import DATA, machine, pretrainer, table

FASHION, EMOJI, DIGITS = "images/fashion-mnist", "images/emoji-captions", "speech/fsdd"
SETS = {
    "vit": FASHION,
    "beit": FASHION,
    "clip": EMOJI,
    "vilt": EMOJI,
    "dalle": EMOJI,
    "s2t": DIGITS,
}
Found = tuple[str, str, str]  # the measure, our figure, and what it stands beside


def train(name: str, out: str, data: Path, *keys: object) -> dict[str, Any]:
    return pretrainer(
        "train", f"objective={name}", f"data.train={data}/train.parquet", f"out={out}", *keys
    )


def scores(name: str, data: Path) -> dict[str, Any]:
    return pretrainer("eval", name, "--data", data / "test.parquet")


def probe(model: str, data: Path) -> float:
    """Fit a logistic regression to the mean of the last states."""
    parts = []
    for split in ("train", "test"):
        file, vectors = data / f"{split}.parquet", f"{model}-{split}.npy"
        pretrainer("embed", model, "--images", file, "--out", vectors)
        parts.append((np.load(vectors), pyarrow.parquet.read_table(file)["label"].to_numpy()))
    regression = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000))
    return regression.fit(*parts[0]).score(*parts[1])


def vit(data: Path) -> Found:
    return "Accuracy", f"{scores('vit', data)['acc']:.1%}", "10% by chance"


def beit(data: Path) -> Found:
    config = json.loads(Path("beit/model/config.json").read_text())
    size = [f"model.layers={config['num_hidden_layers']}", f"model.width={config['hidden_size']}"]
    untrained = []
    for init in ("zero_output", "normal"):  # the better of these is the baseline
        train("beit", init, data, *size, f"model.init={init}", "train.steps=1", "optim.lr=1e-12")
        untrained.append(probe(init, data))
    return "Linear probe", f"{probe('beit', data):.1%}", f"{max(untrained):.1%} on random weights"


def clip(data: Path) -> Found:
    found = scores("clip", data)
    return "Recall@10", f"{found['recall_at_10']:.1%}", f"{10 / found['candidates']:.1%} by chance"


def vilt(data: Path) -> Found:
    return "Matching accuracy", f"{scores('vilt', data)['acc_match']:.1%}", "50% by chance"


def dalle(data: Path) -> Found:
    rows = pyarrow.parquet.read_table(data / "test.parquet", columns=["image", "caption"])
    captions = random.Random(0).sample(rows["caption"].to_pylist(), len(rows))
    Path("shuffled").mkdir()
    pyarrow.parquet.write_table(rows.set_column(1, "caption", [captions]), "shuffled/test.parquet")
    true, shuffled = (scores("dalle", folder)["loss"] for folder in (data, Path("shuffled")))
    return "Loss on the codes", f"{true:.3f}", f"{shuffled:.3f} with shuffled captions"


def s2t(data: Path) -> Found:
    return "Word error rate", f"{scores('s2t', data)['wer']:.1%}", "90% by chance"


MEASURES = {measure.__name__: measure for measure in (vit, beit, clip, vilt, dalle, s2t)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--objectives", nargs="+", choices=list(SETS), default=list(SETS))
    parser.add_argument("--keep", type=Path, help="a new folder for the runs and their reports")
    parser.add_argument("keys", nargs="*", metavar="key=value", help="for every run")
    args, rows = parser.parse_args(), []
    root = args.data.resolve()
    machine()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.keep or Path(scratch)).mkdir(exist_ok=True)
        os.chdir(folder)
        os.environ["PRETRAINER_CACHE"] = os.path.abspath("cache")  # so that preparing counts too
        for name in args.objectives:
            started, run = time.perf_counter(), train(name, name, root / SETS[name], *args.keys)
            row = {"": name, "minutes in all": f"{(time.perf_counter() - started) / 60:.1f}"}
            row["parameters"] = f"{run['parameters'] / 1e6:.2f}M"
            row["waiting for data"] = f"{run['seconds_waiting_for_data'] / run['seconds']:.1%}"
            found = MEASURES[name](root / SETS[name])
            rows.append(row | dict(zip(("measure", "ours", "beside"), found, strict=True)))
            print(rows[-1], flush=True)
    table("On each set's test split, which no run has seen", rows)


if __name__ == "__main__":
    main()
