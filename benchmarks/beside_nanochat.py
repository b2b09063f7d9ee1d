"""How much sooner our defaults reach the bits per byte of nanochat's best setting for some minutes.

A setting is LAYERS,WIDTH,VOCABULARY,BATCH,RATE_FACTOR,DTYPE. The batch counts rows of 256 tokens,
and the factor multiplies nanochat's learning rates. The first seed tries every setting, and the
others repeat the best. peer_nanochat.py lists what nanochat needs.
"""

import argparse
import tempfile
from pathlib import Path

from budget_search import BudgetSearch, Result, comparison, describe

from common import DATA, HERE, flags, machine, run, table

FIELDS = ("layers", "width", "vocab_size", "batch_size", "rate_factor", "dtype")
SETTINGS = ["2,128,4096,8,4,bfloat16", "2,128,2048,8,6,bfloat16"]


def nanochat(args: argparse.Namespace, setting: str, search: BudgetSearch) -> Result:
    options = dict(zip(FIELDS, setting.split(","), strict=True))
    folders = {"source": args.source, "corpus": args.corpus, "home": search.new_folder()}
    words = flags(**options, **folders, seconds=60 * args.minutes, seed=search.seed)
    result = run(HERE / "peer_nanochat.py", *words) | {"setting": setting}
    print(f"  nanochat at {setting}: {describe(result)}", flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a checkout of github.com/karpathy/nanochat")
    parser.add_argument("--corpus", type=Path, default=DATA / "english", help="train and valid.txt")
    parser.add_argument("--minutes", type=float, default=1, help="nanochat's budget")
    parser.add_argument("--settings", nargs="+", default=SETTINGS)
    parser.add_argument("--tries", type=int, default=3)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="of both sides")
    args, rows = parser.parse_args(), []
    machine()
    with tempfile.TemporaryDirectory() as scratch:
        search = BudgetSearch(args.corpus, Path(scratch), args.tries)
        settings, minutes = args.settings, args.minutes / 5
        for search.seed in args.seeds:
            results = [nanochat(args, setting, search) for setting in settings]
            theirs = min(results, key=lambda result: result["score"])
            ours = search.soonest(theirs, [], "minutes", minutes)
            settings, minutes = [theirs["setting"]], ours["budget"]
            rows.append(comparison(f"{theirs['setting']}, seed {search.seed}", theirs, ours))
    table(f"{args.corpus.name}, nanochat for {args.minutes:g} minutes", rows)


if __name__ == "__main__":
    main()
