"""Kills runs, branches and curation jobs beside unbroken twins, and measures long runs' cost.

Linux only. It exits with 1 if any check fails.
"""

import argparse
import os
import signal
import sys
import tempfile
from contextlib import chdir
from typing import NoReturn

from soaking.curation import Curation
from soaking.forking import warm_up
from soaking.kills import SCENARIOS, divide, soak_kills
from soaking.length import soak_length
from soaking.workspace import restart_with_own_mounts, temporary_files, use_temporary_folder

PARTS = ["kills", "length"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--parts", nargs="+", choices=PARTS, help="by default both, or with --scenarios only kills"
    )
    parser.add_argument(
        "--scenarios", nargs="+", choices=SCENARIOS, metavar="NAME", help=", ".join(SCENARIOS)
    )
    parser.add_argument("--kills", type=int, default=1000, help="in all scenarios together")
    parser.add_argument("--jobs", type=int, default=1, help="scenarios that run side by side")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=600, help="of the shorter run in one process")
    args = parser.parse_args()
    if args.kills < 1 or args.jobs < 1:
        parser.error("--kills and --jobs must be at least 1")
    if not args.parts:
        args.parts = ["kills"] if args.scenarios else PARTS
    return args


def exit_in_order(number: int, frame: object) -> NoReturn:
    """Exit so that the commands, which are in process groups of their own, are ended too."""
    for ignored in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ignored, signal.SIG_IGN)
    sys.exit(128 + number)


def main() -> None:
    args = parse_arguments()
    restart_with_own_mounts()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, exit_in_order)
    counts = divide(args.kills, args.scenarios or list(SCENARIOS)) if "kills" in args.parts else {}
    curates = [SCENARIOS[name].kind is Curation for name in counts]
    os.environ["OMP_NUM_THREADS"] = "1"
    faults = []
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        use_temporary_folder()  # libraries may remember it as they are imported
        warm_up(training="length" in args.parts or not all(curates), curation=any(curates))
        if counts:
            faults += soak_kills(counts, args.jobs, args.seed)
        if "length" in args.parts:
            faults += soak_length(args.steps, args.seed)
        faults += [f"{path} is left" for path in temporary_files()]
    sys.exit("\n\n".join(faults) or None)


if __name__ == "__main__":
    main()
