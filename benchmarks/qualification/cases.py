"""The cases of each part, the most valuable first."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from typing import Any

from qualification.environment import MAX_WORKERS, ROOT
from qualification.scheduler import Case
from qualification.workloads import LLAMA_7B_RANK, LLAMA_7B_RANKS, WORKLOADS, Workload

SIDES = {
    "pretrainer": "qualification.pretrainer_side:measure",
    "torchtitan": "qualification.torchtitan_side:measure",
    "plain": "qualification.plain_side:measure",
    "trainer": "qualification.trainer_side:measure",
}
FLOAT8 = {"fp8": ("true", "tensorwise"), "fp8-rowwise": ("rowwise", "rowwise")}  # ours, theirs
# `CONTENDERS` of benchmarks/loss.py, which the driver cannot import.
LOSS_CONTENDERS = (
    *("pretrainer", "torch-compiled", "liger", "cut-cross-entropy"),
    *("linear-cross-entropy", "pretrainer-eager", "torch"),
)
GPU_TESTS = ROOT / "tests" / "gpu"
COMPILED_AT_ONCE = 5  # models of one layer, each of which takes up to about 15 GB
REHEARSAL_SLACK = 4  # a rehearsal may share a few slow cores, so its cases get longer limits


def setup(part: int) -> Case:
    return Case(
        "setup",
        "qualification.machine:set_up",
        {"with_corpus": part > 1},
        max_seconds=150,
        min_seconds=1,
        is_setup=True,
    )


def _tests(name: str, file: str, keywords: str = "", shards: int = 1) -> list[Case]:
    """Return cases that share the tests in tests/gpu/`file` that match pytest's `-k keywords`."""
    return [
        Case(
            f"{name}/{shard + 1}" if shards > 1 else name,
            "qualification.correctness:run_tests",
            {"file": file, "keywords": keywords, "shard": shard, "shards": shards},
            max_seconds=300,
            min_seconds=20,
            at_once=MAX_WORKERS,
        )
        for shard in range(shards)
    ]


def _correctness() -> list[Case]:
    doctor = Case(
        "doctor", "qualification.correctness:run_doctor", max_seconds=240, at_once=MAX_WORKERS
    )
    first = [
        *_tests("families", "test_training.py", "not every_objective"),
        *_tests("resume", "test_resume.py"),
        *_tests("kernels/eager", "test_kernels.py", "not compiled and not recurrent"),
        *_tests("host-sync", "test_host_sync.py"),
        *_tests("one-rank", "test_ranks.py", "one_rank"),
        doctor,
        *_tests("recurrent", "test_kernels.py", "recurrent"),
        *_tests("fork-server", "test_ranks.py", "fork_server"),
    ]
    last = [
        *_tests("objectives/eager", "test_training.py", "every_objective and eager", shards=2),
        *_tests("kernels/compiled", "test_kernels.py", "compiled", shards=3),
        *_tests("several-gpus", "test_ranks.py", "not (one_rank or fork_server or gloo)", shards=2),
        *_tests(
            "objectives/compiled-bf16",
            "test_training.py",
            "every_objective and compiled and bf16",
            shards=6,
        ),
        *_tests(
            "objectives/compiled-fp32",
            "test_training.py",
            "every_objective and compiled and fp32",
            shards=6,
        ),
    ]
    files = {path.name for path in GPU_TESTS.glob("test_*.py")}
    others = []
    for file in sorted(files - {case.arguments.get("file") for case in (*first, *last)}):
        name = file.removeprefix("test_").removesuffix(".py").replace("_", "-")
        others += _tests(name, file, shards=2)
    gloo = _tests("gloo", "test_ranks.py", "gloo", shards=3)
    # Every file has begun before any gets its second case.
    return [*first, *others[::2], *gloo, *others[1::2], *last]


def _timed(name: str, side: str, workload: Workload, **options: Any) -> Case:
    arguments = {"workload": asdict(workload), **options}
    # torchtitan's launch script sets this.
    env = {"PYTORCH_ALLOC_CONF": "expandable_segments:True"} if side == "torchtitan" else {}
    return Case(name, SIDES[side], arguments, max_seconds=150, min_seconds=20, env=env)


def _compiled_first(*cases: Case) -> list[Case]:
    """Return `cases`, after cases that fill the compiler's cache for all of them at once.

    Every side compiles block by block, so a model of one layer has the same graphs.
    """
    ahead = []
    for case in cases:
        arguments = {**case.arguments, "compile_only": True}
        if workload := arguments.get("workload"):
            one_layer = {"layers": 1, "batch_size": workload["micro_batch_size"]}
            arguments["workload"] = workload | one_layer
        ahead.append(
            replace(
                case,
                name=f"{case.name}/compile",
                arguments=arguments,
                min_seconds=case.min_seconds + 40,
                at_once=COMPILED_AT_ONCE,
            )
        )
    return [*ahead, *cases]


def _speed(workloads: dict[str, Workload]) -> list[Case]:
    def bf16(model: str, side: str) -> Case:
        return _timed(f"{model}/{side}", side, workloads[model])

    def float8(model: str, side: str, recipe: str = "fp8") -> Case:
        key, their_name = FLOAT8[recipe]
        options = {"keys": [f"train.fp8={key}"]} if side == "pretrainer" else {"float8": their_name}
        return _timed(f"{model}/{side}/{recipe}", side, workloads[model], **options)

    def whole_graph(model: str) -> Case:
        case = _timed(f"{model}/trainer/whole-graph", "trainer", workloads[model], whole_graph=True)
        return replace(case, max_seconds=300, min_seconds=90)

    llamas = ("1b", "7b-8-layers")  # torchtitan has no GPT-2
    return [
        *_compiled_first(
            *(bf16(model, side) for model in llamas for side in ("pretrainer", "torchtitan")),
            float8("1b", "pretrainer"),
        ),
        *_compiled_first(
            float8("7b-8-layers", "pretrainer"),
            *(float8(model, "torchtitan") for model in llamas),
            *(float8(model, "pretrainer", "fp8-rowwise") for model in llamas),
        ),
        *_compiled_first(
            *(bf16("experts", side) for side in ("pretrainer", "trainer")),
            _timed("experts/dense", "pretrainer", workloads["experts"].dense()),
        ),
        *_compiled_first(
            *(bf16("124m", side) for side in ("pretrainer", "plain", "trainer")),
            *(bf16("1b", side) for side in ("plain", "trainer")),
        ),
        *_compiled_first(
            *(float8(model, "torchtitan", "fp8-rowwise") for model in llamas),
            *(bf16("7b-8-layers", side) for side in ("plain", "trainer")),
        ),
        *(whole_graph(model) for model in ("124m", "7b-8-layers", "1b")),
    ]


def _large_runs(peer_workload: Workload) -> list[Case]:
    def first_rank(name: str, *keys: str, **timing: Any) -> Case:
        arguments = {"recipe": "llama-7b", "examples": LLAMA_7B_RANK.batch_size, "keys": keys}
        arguments |= {"with_profile": False} | timing
        function = "qualification.fake_ranks:measure"
        return Case(name, function, arguments, max_seconds=130, min_seconds=30)

    def torchtitan(name: str, **options: Any) -> Case:
        return _timed(name, "torchtitan", peer_workload, ranks=LLAMA_7B_RANKS, **options)

    def fsdp(name: str, keep_gathered: bool, defer_reduce: bool) -> Case:
        keys = f"parallel.keep_gathered={keep_gathered}", f"parallel.defer_reduce={defer_reduce}"
        return first_rank(f"fsdp/{name}", *keys)

    long_context = ("parallel.context=8", "data.seq_len=32768", "train.batch_size=128")
    large = first_rank("llama-70b", recipe="llama-70b", examples=1, timed_steps=1)
    return [
        *_compiled_first(
            first_rank("llama-7b/pretrainer", with_profile=True),
            torchtitan("llama-7b/torchtitan"),
            first_rank("llama-7b/pretrainer/fp8", "train.fp8=true"),
            first_rank("llama-7b/context", *long_context, examples=4),
            first_rank("llama-7b/tensor", "parallel.tensor=2", examples=16),
        ),
        fsdp("neither", False, False),
        *_compiled_first(
            fsdp("both", True, True),
            torchtitan("llama-7b/torchtitan/fp8", float8="tensorwise"),
            replace(large, max_seconds=190, min_seconds=50),
        ),
        Case("kill-and-resume", "qualification.real_run:run", max_seconds=500, min_seconds=180),
        fsdp("keep-gathered", True, False),  # which `auto` should choose with 80 GB
    ]


def _choices(workloads: dict[str, Workload]) -> list[Case]:
    """Return the cases that `verdicts.CHOICES` compares. Each changes one thing."""
    llama, small = workloads["1b"], workloads["124m"]
    launch_bound = replace(small, batch_size=small.micro_batch_size, micro_batch_size=2)
    masks = {
        "causal": (),
        "documents": ("data.isolate_documents=true",),
        "window": ("model.family=mistral", f"model.window={llama.seq_len // 4}"),
    }

    def changed(name: str, workload: Workload, *keys: str, **options: Any) -> Case:
        return _timed(name, "pretrainer", workload, keys=keys, **options)

    def attention(mask: str, backend: str) -> Case:
        forced = None if backend == "auto" else backend
        case = changed(f"{mask}/{backend}", llama, *masks[mask], attention=forced)
        if backend not in ("flash", "cudnn"):
            return case
        # AOTAutograd's cache ignores SDPA's kernel, and would return the default's graph.
        return replace(case, env={"TORCHINDUCTOR_AUTOGRAD_CACHE": "0"})

    def checkpointing(value: str) -> Case:
        return changed(f"checkpointing/{value}", llama, f"train.activation_checkpointing={value}")

    def loss(name: str, contender: str, chunk_rows: int | None = None) -> Case:
        arguments = {"workload": asdict(llama), "contender": contender, "chunk_rows": chunk_rows}
        return Case(name, "qualification.loss_race:measure", arguments, max_seconds=90)

    def save(name: str, buffers: str, background: bool) -> Case:
        keys = "checkpoint.every=3", f"checkpoint.background={background}"
        return changed(f"save/{name}", small, *keys, save_buffers=buffers)

    rows = llama.micro_batch_size * llama.seq_len
    return [
        *_compiled_first(
            changed("1b/default", llama),
            *(attention("documents", backend) for backend in ("auto", "flex", "dense")),
            changed("124m/default", small),
        ),
        changed("cuda-graphs/true", small, "train.cuda_graphs=true"),
        *(loss(f"loss/{contender}", contender) for contender in LOSS_CONTENDERS[:4]),
        *(loss(f"loss-chunk/{rows // count}", "pretrainer", rows // count) for count in (2, 8)),
        save("pinned", "pinned", True),
        save("pageable", "pageable", True),
        *_compiled_first(
            *(attention("window", backend) for backend in ("auto", "flex")),
            checkpointing("selective"),
            checkpointing("true"),
            attention("causal", "flash"),
        ),
        *_compiled_first(
            changed("lora/bf16-base", llama, "model.lora=16", base_dtype="bfloat16"),
            changed("lora/fp32-base", llama, "model.lora=16", base_dtype="float32"),
            attention("window", "dense"),
            changed("deterministic/true", llama, "train.deterministic=true"),
            changed("small-graphs/false", launch_bound),
        ),
        changed("small-graphs/true", launch_bound, "train.cuda_graphs=true"),
        changed("1b/muon", llama, "optim.name=muon"),
        changed("124m/muon", small, "optim.name=muon"),
        changed("workers/0", small, "data.workers=0"),
        save("foreground", "pageable", False),
        *(loss(f"loss/{contender}", contender) for contender in LOSS_CONTENDERS[4:]),
        *(loss(f"loss-chunk/{rows // count}", "pretrainer", rows // count) for count in (1, 32)),
        # On an H100, `auto` should have chosen these three already.
        *_compiled_first(
            attention("documents", "varlen"),
            attention("window", "varlen"),
            attention("causal", "cudnn"),
            changed("micro-batch/1", replace(llama, micro_batch_size=1)),
        ),
        changed(f"micro-batch/{llama.micro_batch_size}", llama),
        changed("micro-batch/auto", llama, "train.micro_batch_size=auto"),
    ]


def of_part(part: int, device: str) -> list[Case]:
    workloads, llama_7b_rank = WORKLOADS, LLAMA_7B_RANK
    if device == "cpu":
        workloads = {model: workload.tiny() for model, workload in WORKLOADS.items()}
        llama_7b_rank = LLAMA_7B_RANK.tiny()
    if part == 1:
        cases = _correctness()
    elif part == 2:
        cases = _speed(workloads)
    elif part == 3:
        cases = _large_runs(llama_7b_rank)
    else:
        cases = _choices(workloads)
    if device == "cpu":
        return [replace(case, max_seconds=REHEARSAL_SLACK * case.max_seconds) for case in cases]
    return cases


def select(cases: Sequence[Case], patterns: Sequence[str] | None) -> list[Case]:
    """Return the cases whose names match any shell-style pattern, in their usual order."""
    if not patterns:
        return list(cases)
    for pattern in patterns:
        if not any(fnmatchcase(case.name, pattern) for case in cases):
            raise ValueError(f"no case of this part matches {pattern!r}; --list prints their names")
    return [case for case in cases if any(fnmatchcase(case.name, x) for x in patterns)]
