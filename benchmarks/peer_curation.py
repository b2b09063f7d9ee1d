"""datatrove's side of curation.py. It runs under the peer's Python, as peer_filters.py describes.

It has one task for each worker, forked from this process, since every further task would load its
models again. Like Pretrainer, it stores what each filter removes.
"""

import argparse
import json
from pathlib import Path

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.base import PipelineStep
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.extractors import Trafilatura
from datatrove.pipeline.formatters import PIIFormatter
from datatrove.pipeline.readers import JsonlReader, WarcReader
from datatrove.pipeline.writers import JsonlWriter
from datatrove.utils.hashing import HashConfig

from peer_filters import web_filters


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["web", "minhash"])
    parser.add_argument("source")
    parser.add_argument("out")
    parser.add_argument("--configs", type=Path)
    parser.add_argument("--workers", type=int, required=True)
    args = parser.parse_args()
    out, config = args.out, minhash.MinhashConfig(hash_config=HashConfig(64, "xxhash"))

    def run(name: str, steps: list[PipelineStep], tasks: int = args.workers) -> None:
        workers = min(tasks, args.workers)
        options = {"logging_dir": f"{out}/logs/{name}", "start_method": "fork"}
        LocalPipelineExecutor(steps, tasks, workers, **options).run()

    def writer(name: str) -> JsonlWriter:
        return JsonlWriter(f"{out}/{name}", compression=None)

    texts, last_steps = args.source, []
    if args.kind == "web":
        filters = web_filters(args.configs)
        for number, step in enumerate(filters):
            step.exclusion_writer = writer(f"removed-{number}")
        extractor = Trafilatura(favour_precision=True, timeout=5)
        run("filter", [WarcReader(args.source), extractor, *filters, writer("filtered")])
        texts, last_steps = f"{out}/filtered", [PIIFormatter()]
    run("sign", [JsonlReader(texts), minhash.MinhashDedupSignature(f"{out}/signatures", config)])
    buckets = minhash.MinhashDedupBuckets(f"{out}/signatures", f"{out}/buckets", config=config)
    run("buckets", [buckets], config.num_buckets)
    run("cluster", [minhash.MinhashDedupCluster(f"{out}/buckets", f"{out}/ids", config)], 1)
    duplicates = minhash.MinhashDedupFilter(f"{out}/ids", exclusion_writer=writer("duplicates"))
    run("write", [JsonlReader(texts), duplicates, *last_steps, writer("kept")])
    kept = sum(path.read_bytes().count(b"\n") for path in Path(out, "kept").iterdir())
    print(json.dumps({"kept": kept}))


if __name__ == "__main__":
    main()
