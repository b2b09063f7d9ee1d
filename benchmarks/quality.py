"""How much sooner we reach the Trainer's bits per byte, at its size and at the size `auto` picks.

Only whole runs count, each with its own complete schedule: ours is repeated with other budgets,
and the shortest one that reaches the target is the result. Nothing is interpolated.
"""

import argparse
import json
import math
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from common import DATA, PEER_SIZE, machine, peer, peer_settings, pretrainer, run, table, take_turns

BATCH, LENGTH, VOCABULARY = 8, 256, 8192
CLOSE_ENOUGH = 0.012  # of the target; a shorter run would gain little
SLOPE = (
    0.065  # the share by which bits per byte fall when a budget grows e times; guides the search
)
Result = dict[str, Any]


class Contest:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args, self.scratch, self.count, self.seed = args, scratch, 0, args.seeds[0]
        self.train, self.valid = args.corpus / "train.txt", args.corpus / "valid.txt"
        self.tokenizer = scratch / "tokenizer"
        options = ["--data", self.train, "--vocab-size", VOCABULARY]
        pretrainer("tokenizer", "train", self.tokenizer, *options)
        self.setting = self.fastest_setting()

    def folder(self) -> Path:
        self.count += 1
        return self.scratch / str(self.count)

    def peer_words(self, **options: object) -> list[object]:
        work = {"vocab_size": VOCABULARY, "batch_size": BATCH, "seq_len": LENGTH}
        work |= {"corpus": self.train, "tokenizer": self.tokenizer, "seed": self.seed}
        return peer(**work, **options)

    def fastest_setting(self) -> dict[str, bool]:
        settings = peer_settings(machine())
        trials = take_turns({k: self.peer_words(steps=10, **v) for k, v in settings.items()})
        name = max(trials, key=lambda label: trials[label]["tokens_per_second"])
        for label, trial in trials.items():
            print(f"  {label}: {trial['tokens_per_second']:,.0f} tokens/s", flush=True)
        return settings[name]

    def best_peer(self, size: Mapping[str, int], rates: list[float]) -> Result:
        results, steps = [], self.args.tokens // (BATCH * LENGTH)
        for rate in rates:
            out = self.folder()
            result = run(*self.peer_words(steps=steps, lr=rate, save=out, **size, **self.setting))
            shutil.copytree(self.tokenizer, out, dirs_exist_ok=True)
            bits = pretrainer("eval", out, "--data", self.valid)["bits_per_byte"]
            tokens = steps * BATCH * LENGTH
            results.append(result | {"bits": bits, "size": size, "tokens": tokens, "rate": rate})
            print(f"  Trainer at {rate:g}: {describe(results[-1])}", flush=True)
        return min(results, key=lambda result: result["bits"])

    def ours(self, keys: list[str]) -> Result:
        out, data = self.folder(), [f"data.train={self.train}", f"data.valid={self.valid}"]
        rest = ["validation.every=null", f"train.seed={self.seed}"]
        result = pretrainer("train", f"out={out}", *data, *keys, *rest)
        shape = json.loads((out / "run.json").read_text())["architecture"]
        size = {key: shape[key] for key in PEER_SIZE}
        result |= {"bits": result["valid"]["bits_per_byte"], "size": size}
        print(f"  Pretrainer: {describe(result)}", flush=True)
        return result

    def soonest(self, target: Result, keys: list[str], key: str, budget: float) -> Result:
        """Search for the least budget under `key` that reaches the target."""
        results = []
        for _ in range(self.args.tries):
            amount = round(budget, 4 if key == "minutes" else None)
            results.append(self.ours([*keys, f"train.{key}={amount}"]) | {"budget": amount})
            gap = results[-1]["bits"] / target["bits"] - 1
            if -CLOSE_ENOUGH < gap <= 0:
                break
            budget *= math.exp((gap + CLOSE_ENOUGH / 3) / SLOPE)
        reached = [result for result in results if result["bits"] <= target["bits"]]
        return min(reached, key=lambda result: result["seconds"], default=results[-1])

    def at_size_of(self, target: Result, tokens: float) -> Result:
        keys = [f"model.{key}={value}" for key, value in target["size"].items()]
        keys += [f"tokenizer.path={self.tokenizer}", f"data.seq_len={LENGTH}"]
        return self.soonest(target, keys, "tokens", tokens)


def describe(result: Result) -> str:
    return (
        f"{result['size']['layers']} x {result['size']['width']}, {result['tokens'] / 1e3:,.0f}k "
        f"tokens, {result['bits']:.3f} bits per byte, {result['seconds']:.1f} s"
    )


def row(name: str, theirs: Result, ours: Result) -> dict[str, str]:
    sooner = f"{theirs['seconds'] / ours['seconds']:.1f}"
    return {
        "": name,
        "Trainer": describe(theirs),
        "Pretrainer": describe(ours),
        "times sooner": sooner if ours["bits"] <= theirs["bits"] else "not reached",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    rates = {"type": float, "default": [5e-4, 1e-3, 2e-3, 4e-3]}
    parser.add_argument("--corpus", type=Path, default=DATA / "english", help="train and valid.txt")
    parser.add_argument("--tokens", type=int, default=1_000_000, help="the Trainer's budget")
    parser.add_argument("--rates", nargs="+", **rates, help="the Trainer's, at its own size")
    parser.add_argument("--small-rates", nargs="*", **rates, help="at auto's size; none skips it")
    parser.add_argument("--first-share", type=float, default=0.32, help="of --tokens, to try first")
    parser.add_argument("--tries", type=int, default=3)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="of both sides")
    args, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        contest = Contest(args, Path(scratch))
        first_tokens = args.first_share * args.tokens
        rates, tokens, minutes = args.rates, first_tokens, None
        for contest.seed in args.seeds:  # each begins with the rate and budgets of the one before
            theirs = contest.best_peer(PEER_SIZE, rates)
            same = contest.at_size_of(theirs, tokens)
            minutes = minutes or theirs["seconds"] / 60 * args.first_share / 6
            auto = contest.soonest(theirs, [], "minutes", minutes)
            rates, tokens, minutes = [theirs["rate"]], same["budget"], auto["budget"]
            rows += [row(f"same size, seed {contest.seed}", theirs, same)]
            rows += [row(f"auto, seed {contest.seed}", theirs, auto)]
        if args.small_rates:
            small = contest.best_peer(auto["size"], args.small_rates)
            rows.append(row("both at auto's size", small, contest.at_size_of(small, first_tokens)))
    table(f"{args.corpus.name}, the Trainer on {args.tokens:,} tokens", rows)


if __name__ == "__main__":
    main()
