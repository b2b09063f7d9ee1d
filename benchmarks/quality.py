"""How much sooner we reach the Trainer's validation loss, at its size and at the size `auto` picks.

For `lm` the score is bits per byte. For `mlm` it is the loss at 15% masking with the Trainer's
tokenizer, and both sides' models are also fine-tuned on SST-2 after equal minutes.
"""

import argparse
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from budget_search import BudgetSearch, Result, comparison, describe

from common import (
    DATA,
    PEER_SIZE,
    UNGATED_SIZE,
    machine,
    peer,
    peer_settings,
    pretrainer,
    run,
    table,
    take_turns,
)

BATCH, LENGTH, VOCABULARY = 8, 256, 8192


class Contest:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args, self.is_masked = args, args.objective == "mlm"
        self.search = BudgetSearch(args.corpus, scratch, args.tries, args.seeds[0])
        self.size = UNGATED_SIZE if self.is_masked else PEER_SIZE
        self.tokenizer = scratch / "tokenizer"
        self.keys = [f"objective={args.objective}"]
        if self.is_masked:  # its loss is for each token, so both sides need the same ones
            self.search.metric, self.search.slope = "loss", 0.12
            self.keys.append(f"tokenizer.path={self.tokenizer}")
        options = ["--data", args.corpus / "train.txt", "--objective", args.objective]
        pretrainer("tokenizer", "train", self.tokenizer, *options, "--vocab-size", VOCABULARY)
        self.setting = self.fastest_setting()

    def peer_words(self, **options: object) -> list[object]:
        work = {"vocab_size": VOCABULARY, "batch_size": BATCH, "seq_len": LENGTH}
        work |= {"corpus": self.args.corpus / "train.txt", "tokenizer": self.tokenizer}
        return peer(**work, bert=self.is_masked, seed=self.search.seed, **options)

    def fastest_setting(self) -> dict[str, bool]:
        settings = peer_settings(machine())
        trials = take_turns(
            {name: self.peer_words(steps=10, **self.size, **x) for name, x in settings.items()}
        )
        name = max(trials, key=lambda label: trials[label]["tokens_per_second"])
        for label, trial in trials.items():
            print(f"  {label}: {trial['tokens_per_second']:,.0f} tokens/s", flush=True)
        return settings[name]

    def best_peer(self, size: Mapping[str, int], rates: list[float]) -> Result:
        results, steps = [], self.args.tokens // (BATCH * LENGTH)
        for rate in rates:
            out = self.search.new_folder()
            result = run(*self.peer_words(steps=steps, lr=rate, save=out, **size, **self.setting))
            shutil.copytree(self.tokenizer, out, dirs_exist_ok=True)
            score = pretrainer("eval", out, "--data", self.args.corpus / "valid.txt")
            result |= {"score": score[self.search.metric], "size": size, "model": out}
            results.append(result | {"tokens": steps * BATCH * LENGTH, "rate": rate})
            print(f"  Trainer at {rate:g}: {describe(results[-1])}", flush=True)
        return min(results, key=lambda result: result["score"])

    def at_size_of(self, target: Result, tokens: float) -> Result:
        keys = [*self.keys, *(f"model.{key}={value}" for key, value in target["size"].items())]
        keys += [f"tokenizer.path={self.tokenizer}", f"data.seq_len={LENGTH}"]
        return self.search.soonest(target, keys, "tokens", tokens)

    def fine_tuned_accuracy(self, result: Result) -> float:
        """Return the accuracy on SST-2. Pretrainer fine-tunes both sides' models alike."""
        data = DATA / "tasks" / "sst2"
        keys = [f"data.train={data / 'train.tsv'}", f"data.valid={data / 'dev.tsv'}"]
        keys += [f"model.path={result['model']}", "validation.every=null"]
        keys += [f"train.seed={self.search.seed}", f"out={self.search.new_folder()}"]
        return pretrainer("finetune", "classifier", *keys)["valid"]["acc"]

    def after_equal_minutes(self, theirs: Result) -> dict[str, object]:
        ours = self.search.train([*self.keys, f"train.minutes={theirs['seconds'] / 60:.4f}"])
        row: dict[str, object] = {"seed": self.search.seed}
        for side, result in {"Trainer": theirs, "Pretrainer": ours}.items():
            row[side] = f"{describe(result)}: {self.fine_tuned_accuracy(result):.1%}"
        print(f"  {row}", flush=True)
        return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    rates = {"type": float, "default": [5e-4, 1e-3, 2e-3, 4e-3]}
    parser.add_argument("--objective", choices=["lm", "mlm"], default="lm")
    parser.add_argument("--corpus", type=Path, default=DATA / "english", help="train and valid.txt")
    parser.add_argument("--tokens", type=int, default=1_000_000, help="the Trainer's budget")
    parser.add_argument("--rates", nargs="+", **rates, help="the Trainer's, at its own size")
    parser.add_argument("--small-rates", nargs="*", **rates, help="at auto's size; none skips it")
    parser.add_argument("--first-share", type=float, default=0.32, help="of --tokens, to try first")
    parser.add_argument("--tries", type=int, default=3)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="of both sides")
    args, rows, accuracies = parser.parse_args(), [], []
    with tempfile.TemporaryDirectory() as scratch:
        contest = Contest(args, Path(scratch))
        first_tokens = args.first_share * args.tokens
        rates, tokens, minutes = args.rates, first_tokens, None
        for seed in args.seeds:  # each begins with the rate and the budgets of the one before
            contest.search.seed = seed
            theirs = contest.best_peer(contest.size, rates)
            same = contest.at_size_of(theirs, tokens)
            minutes = minutes or theirs["seconds"] / 60 * args.first_share / 6
            auto = contest.search.soonest(theirs, contest.keys, "minutes", minutes)
            rates, tokens, minutes = [theirs["rate"]], same["budget"], auto["budget"]
            rows.append(comparison(f"same size, seed {seed}", theirs, same))
            rows.append(comparison(f"auto, seed {seed}", theirs, auto))
            if contest.is_masked:
                accuracies.append(contest.after_equal_minutes(theirs))
        if args.small_rates:
            small = contest.best_peer(auto["size"], args.small_rates)
            ours = contest.at_size_of(small, first_tokens)
            rows.append(comparison("both at auto's size", small, ours))
    table(f"{args.corpus.name}, the Trainer on {args.tokens:,} tokens", rows)
    if accuracies:
        table("Accuracy on SST-2 after equal minutes of pre-training", accuracies)


if __name__ == "__main__":
    main()
