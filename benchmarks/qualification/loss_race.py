"""Run one contender of `benchmarks/loss.py` on the output layer of a workload."""

from typing import Any

from loss import race

from qualification.worker import Job
from qualification.workloads import Workload


def measure(
    job: Job, workload: dict[str, Any], contender: str, chunk_rows: int | None = None
) -> None:
    work = Workload(**workload)
    rows = work.micro_batch_size * work.seq_len
    job.record(workload=workload)
    result = race(contender, rows, work.hidden_size, work.vocab_size, job.device, chunk_rows)
    if "seconds" in result:  # a line's `seconds` are those of the whole case
        result["loss_seconds"] = result.pop("seconds")
    job.record(**result)
