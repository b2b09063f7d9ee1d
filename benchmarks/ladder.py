"""Runs a ladder in each language, trains the run that it predicts, and compares the two losses.

Further `key=value` arguments go to both commands. `--rules` also trains each budget's best trial at
half and twice its batch size, to check `auto`'s rules for the batch and the learning rate.
"""

import argparse
import os
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from common import DATA, pretrainer, table

CORPORA = DATA.absolute()
LANGUAGES = ("english", "zh-tw")
QUICK = ["checkpoint.export=false", "validation.every=null"]  # neither changes the loss
Result = Mapping[str, Any]


def compare_forecast(name: str, keys: Sequence[str], ladder: Result) -> dict[str, str]:
    forecast = ladder["prediction"]
    out = f"out={name}-{forecast['flops']:.2g}"
    real = pretrainer("train", *keys, *forecast["overrides"], out)["valid"]["loss"]
    return {
        "corpus": name,
        "trials": str(len(ladder["trials"])),
        "parameters": f"{forecast['parameters']:,}",
        "epochs": f"{forecast['epochs']:.1f}",
        "predicted": f"{forecast['loss']:.4f}",
        "real": f"{real:.4f}",
        "error": f"{forecast['loss'] / real - 1:+.2%}",
        "stated error": f"{forecast['error']:.1%}",
        "back-test": f"{forecast['backtest']['loss']['error']:+.2%}",
    }


def check_rules(name: str, keys: Sequence[str], ladder: Result) -> list[dict[str, str]]:
    """Compare each budget's best learning rate with `auto`'s, and its batch with two others."""
    tokenizer = [x for x in ladder["prediction"]["overrides"] if x.startswith("tokenizer.")]
    rows = []
    for budget in ladder["budgets"]:
        trial = next(x for x in ladder["trials"] if x["run"] == budget["run"])
        settings = trial["settings"]
        same = [*keys, *tokenizer, *(f"{key}={value}" for key, value in settings.items())]
        auto_lr = pretrainer("plan", *same, "optim.lr=auto")["lr"]
        row = {"corpus": name, "trial": trial["run"], "loss": f"{trial['loss']:.4f}"}
        row["best rate over auto's"] = f"{budget['lr'] / auto_lr:.2f}"
        for label, factor in (("half the batch", 0.5), ("twice the batch", 2)):
            batch, steps = settings["train.batch_size"] * factor, settings["train.steps"] / factor
            row[label] = ""
            if batch >= 1:
                other = [f"train.batch_size={batch:.0f}", f"train.steps={steps:.0f}"]
                result = pretrainer("train", *same, *other, f"out={name}-{trial['run']}-{factor}")
                row[label] = f"{result['valid']['loss'] / trial['loss'] - 1:+.2%}"
        rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keys", nargs="*", metavar="key=value")
    parser.add_argument("--ladder", default="2e10,6e10,2e11")
    parser.add_argument("--predict", help="default: 10 times the largest budget")
    parser.add_argument("--corpora", nargs="+", choices=LANGUAGES, default=LANGUAGES)
    parser.add_argument("--rules", action="store_true", help="check auto's rules as well")
    parser.add_argument("--work", help="a folder that keeps the runs, to resume or extend them")
    args = parser.parse_args()
    flags = ["--ladder", args.ladder, *(["--predict", args.predict] if args.predict else [])]
    forecasts, rules = [], []
    with tempfile.TemporaryDirectory() as scratch:
        os.makedirs(args.work or scratch, exist_ok=True)
        os.chdir(args.work or scratch)
        for name in args.corpora:
            data = [f"data.{x}={CORPORA / name / x}.txt" for x in ("train", "valid")]
            keys = [*data, *QUICK, *args.keys]
            ladder = pretrainer("sweep", *keys, f"out={name}", *flags)
            forecasts.append(compare_forecast(name, keys, ladder))
            if args.rules:
                rules += check_rules(name, keys, ladder)
    table(f"Validation loss, predicted from {args.ladder} FLOPs", forecasts)
    if rules:
        table("The change in loss with another batch size, at equal tokens", rules)


if __name__ == "__main__":
    main()
