"""The parts of `benchmarks/gpu.py`.

The driver imports `cases`, `environment`, `results`, `scheduler`, `summary`, `verdicts`,
`wheels` and `workloads`, which must need nothing but the standard library. The other modules run in
a case's own process, which `worker` starts.
"""
