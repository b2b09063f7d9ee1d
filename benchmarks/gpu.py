"""Qualify a GPU: test Pretrainer on it, measure its speed, and try the large recipes.

    python benchmarks/gpu.py pack                        # beforehand, for an offline node
    python benchmarks/gpu.py --part 1 --out DIR          # on the node; then parts 2, 3 and 4
    python benchmarks/gpu.py verdicts DIR/results.jsonl  # afterwards, of any number of files

Part 1 is correctness, part 2 is speed against the peers and in float8, part 3 is the large recipes
and a real run, and part 4 races each default against its alternatives.
docs/reference/benchmarks.md describes the cases and the fields of DIR/results.jsonl.

The exit status is 0 if every case passed, 1 if any failed, and 3 if none failed but time ran out.
"""

import argparse
import signal
import sys
import tempfile
import time
from pathlib import Path

# These modules need only the standard library, so they work before anything is installed.
from qualification import cases, environment, summary, verdicts, wheels
from qualification.results import Results, read_lines
from qualification.scheduler import Scheduler

SECONDS_TO_CLEAN_UP = 6  # to kill the last cases, print the table and delete the scratch files
SECONDS = {1: 330, 2: 390, 3: 450, 4: 510}  # of each part; together they fit in half an hour


def pack(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="gpu.py pack", description="Download the wheels that an offline node lacks."
    )
    parser.add_argument("--python", default="3.12", help="the node's Python (%(default)s)")
    parser.add_argument("--machine", default="x86_64", help="its `uname -m` (%(default)s)")
    parser.add_argument(
        "--installed",
        type=Path,
        default=wheels.USUALLY_INSTALLED,
        help="the node's packages, as from `pip list --format=freeze` (a PyTorch image's)",
    )
    parser.add_argument(
        "--max-mib", type=float, default=64, help="for the tree and the wheels (%(default)s)"
    )
    parser.add_argument("--wheels", type=Path, default=wheels.FOLDER, help="where to put them")
    args = parser.parse_args(argv)
    target = wheels.Target(args.python, args.machine)
    room = args.max_mib * 2**20 - environment.tree_bytes()
    try:
        wheels.pack(args.wheels, target, wheels.read_names(args.installed), room)
    except wheels.CannotPack as error:
        print(error, file=sys.stderr)
        return 1
    size = (environment.tree_bytes() + wheels.packed_bytes(args.wheels)) / 2**20
    print(f"The tree and {args.wheels} take {size:.1f} MiB, of at most {args.max_mib:g}.")
    if size > args.max_mib:
        print("That is too much. Remove untracked files, or raise --max-mib.", file=sys.stderr)
        return 1
    return 0


def print_verdicts(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="gpu.py verdicts", description="State what the results of several jobs have settled."
    )
    parser.add_argument("files", type=Path, nargs="+", help="their results.jsonl, the oldest first")
    try:
        lines = [line for path in parser.parse_args(argv).files for line in read_lines(path)]
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(*verdicts.of(lines) or ["These results settle nothing."], sep="\n")
    return 0


def run_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--part", type=int, choices=SECONDS, required=True)
    parser.add_argument(
        "--seconds", type=float, help=f"the limit for the whole command (by part: {SECONDS})"
    )
    parser.add_argument("--out", type=Path, help="the folder for results.jsonl and failures.log")
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses at a tiny size"
    )
    parser.add_argument(
        "--cases", nargs="+", metavar="PATTERN", help="run only these, as in '1b/*' doctor"
    )
    parser.add_argument("--list", action="store_true", help="print the names of the part's cases")
    parser.add_argument(
        "--workers", type=int, help="the most cases at once (half of the cores, up to 16)"
    )
    parser.add_argument(
        "--teraflops", type=float, help="the peak that MFU refers to (the card's dense bf16 figure)"
    )
    parser.add_argument("--wheels", type=Path, default=wheels.FOLDER, help="where `pack` put them")
    return parser


def run(argv: list[str]) -> int:
    started = time.monotonic()
    parser = run_parser()
    args = parser.parse_args(argv)
    try:
        selected = cases.select(cases.of_part(args.part, args.device), args.cases)
    except ValueError as error:
        parser.error(str(error))
    if args.list:
        print(*(case.name for case in selected), sep="\n")
        return 0
    if args.out is None:
        parser.error("name a folder for the results with --out")
    workers = environment.default_workers() if args.workers is None else args.workers
    if workers < 1:
        parser.error("--workers must be at least 1")
    seconds = SECONDS[args.part] if args.seconds is None else args.seconds
    if seconds < 0:
        parser.error("--seconds cannot be negative")
    if args.teraflops is not None and args.teraflops <= 0:
        parser.error("--teraflops must be above 0")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out: cannot create the folder {args.out}: {error.strerror}")

    # A job scheduler's SIGTERM is treated like Ctrl-C: stop the cases, and still print the table.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="qualify-", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        packages = wheels.install(args.wheels, scratch / "packages")
        facts = {"part": args.part, "device": args.device}
        facts |= environment.describe_source(wheels.read_manifest(args.wheels))
        results = Results(args.out, facts)
        scheduler = Scheduler(
            results,
            scratch,
            environment.for_cases(packages, scratch, args.device, one_gpu=args.part > 1),
            settings={"device": args.device, "teraflops": args.teraflops},
            deadline=started + seconds - SECONDS_TO_CLEAN_UP,
            workers=workers,
        )
        scheduler.run([cases.setup(args.part), *selected])
        print(summary.report(results), flush=True)
    return results.exit_status()


if __name__ == "__main__":
    command = {"pack": pack, "verdicts": print_verdicts}.get("".join(sys.argv[1:2]))
    sys.exit(command(sys.argv[2:]) if command else run(sys.argv[1:]))
