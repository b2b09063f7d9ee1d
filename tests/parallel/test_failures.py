"""Tests ranks that die, hang or get a signal, under each launcher."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from pretrainer.objectives.config import OBJECTIVES
from pretrainer.parallel.launchers import RankInfo, find_rank_info

from support import assert_same_run, command, refused, spawn, succeed, train, train_args

HERE = Path(__file__).parent
RUN = ["train.steps=30", "model.dropout=0.1", "checkpoint.every=5", "parallel.shard=true"]
RUN += ["model.family=llama", "model.embedding_norm=true"]  # skips the export's logit check
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs POSIX signals and /proc")


@pytest.fixture(scope="module")
def uninterrupted(corpus, tmp_path_factory):
    train(corpus, out := tmp_path_factory.mktemp("uninterrupted"), *RUN, "parallel.processes=2")
    return out


@pytest.fixture
def args(corpus, monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    monkeypatch.setattr(OBJECTIVES, "_loaded", dict(OBJECTIVES._loaded))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    __import__("faults")
    yield train_args(corpus, "run", *RUN, "objective=faulty")
    del sys.modules["faults"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.integration
def test_each_failure_names_its_rank_and_the_run_resumes_exactly(args, uninterrupted, monkeypatch):
    for fault, expected in {
        "1:6:kill": ["Rank 1 (process ", "was killed by SIGKILL"],
        "1:11:hang": ["Rank 1 (process ", "no progress for 2 seconds, in sleep_for_ever at"],
        "0:16:freeze": ["Rank 0 (process ", "does not answer"],
        "1:21:raise": ["ZeroDivisionError", "Rank 1 failed"],
    }.items():
        monkeypatch.setenv("FAULT", fault)
        limit = ["parallel.timeout=2"] if fault.endswith(("hang", "freeze")) else []
        result = command(*args, "parallel.processes=2", *limit)
        assert result.status == 1 and result.err.count("Error: Rank") == 1, result.err
        assert all(part in result.err for part in expected), result.err
        if fault.endswith("hang"):
            assert "last finished step 11" in result.err and "run/flight-recorder" in result.err
            dumps = [Path(f"run/flight-recorder/rank-0000{rank}.json") for rank in (0, 1)]
            begun = [json.loads(x.read_text())["entries"][-1]["record_id"] for x in dumps]
            assert begun[0] > begun[1]  # rank 0 is in a collective that rank 1 has not reached
    monkeypatch.setenv("FAULT", "1:23:signal")
    stopped = succeed(*args, "parallel.processes=2")
    assert (stopped["resumed_from"], stopped["finished"]) == (20, False) and stopped["step"] in (
        24,
        25,
    )
    assert succeed(*args, "parallel.processes=2")["resumed_from"] == stopped["step"]
    assert_same_run(Path("run"), uninterrupted)


@pytest.mark.integration
def test_a_hang_during_the_timing_steps_is_detected(args, monkeypatch):
    monkeypatch.setenv("FAULT", "1:0:hang")
    timed = ["train.steps=null", "train.minutes=0.1", "parallel.timeout=2"]
    log = command(*args, *timed, "parallel.processes=2").err
    assert "Error: Rank 1 (process " in log and "in sleep_for_ever at" in log


@pytest.mark.integration
def test_sharded_ranks_go_on_when_a_block_fails_to_compile(args, uninterrupted, monkeypatch):
    monkeypatch.setenv("WEAK_COMPILER", "1")
    result = command(*args, "parallel.processes=2", "train.compile=true")
    assert result.status == 0 and "Compilation failed" in result.err, result.err
    assert_same_run(Path("run"), uninterrupted)


@pytest.mark.integration
def test_a_pipeline_does_not_bypass_an_objectives_own_step(args):
    assert "a `step` of its own" in refused(*args, "parallel.processes=2", "parallel.pipeline=2")


@pytest.mark.integration
def test_ctrl_c_makes_all_ranks_save_and_exit(corpus):
    endless = train_args(corpus, "run", *RUN, "train.steps=1M", "train.compile=false")
    with spawn(*endless, "parallel.processes=2", "--json", start_new_session=True) as parent:
        while not list(Path("run/checkpoints").glob("step-*")) and parent.poll() is None:
            time.sleep(0.1)
        os.killpg(parent.pid, signal.SIGINT)  # as Ctrl-C does
        out, errors = parent.communicate(timeout=120)  # the pipes close with the last process
    assert parent.returncode == 0 and "Traceback" not in errors
    assert Path(f"run/checkpoints/step-{json.loads(out)['step']}/manifest.json").exists()


@pytest.mark.thorough
def test_two_agents_survive_a_killed_worker_and_a_killed_agent(args, uninterrupted, monkeypatch):
    monkeypatch.setenv("FAULT", "1:7:kill 1:17:kill-agent")
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")  # or no new agent can join
    line = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    line += ["--max-restarts=9", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    timing = "keep_alive_interval=1,keep_alive_max_attempt=5,last_call_timeout=1"

    def agent(name, is_host):
        address = "127.0.0.1" if is_host else "127.0.0.2"
        options = [f"--local-addr={address}", f"--rdzv-conf=is_host={is_host},{timing}"]
        with open(name, "w") as log:
            started = [*line, *options, HERE / "faults.py", *args]
            return subprocess.Popen(started, stdout=log, stderr=log)

    agents = [agent("first.log", True), agent("second.log", False)]
    try:
        assert agents[1].wait(240) == -signal.SIGKILL, Path("second.log").read_text()
        agents.append(agent("third.log", False))
        assert (agents[0].wait(240), agents[2].wait(60)) == (0, 0), Path("first.log").read_text()
    finally:
        for process in agents:
            process.terminate()
    log = Path("first.log").read_text()
    assert "Error: Rank 1 (process " in log and "Resuming from step 15" in log
    assert_same_run(Path("run"), uninterrupted)


@pytest.mark.thorough
def test_the_slurm_script_requeues_until_the_run_is_finished(args, uninterrupted, monkeypatch):
    stand_ins = {
        "srun": f"""shift
            export SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE='1(x2)' SLURM_LOCALID=0
            export SLURM_STEP_NODELIST='127.0.0.[1-2]' MASTER_PORT={free_port()}
            SLURM_PROCID=1 SLURM_NODEID=1 {sys.executable} {HERE / "faults.py"} "$@" &
            SLURM_PROCID=0 SLURM_NODEID=0 {sys.executable} {HERE / "faults.py"} "$@" && wait $!""",
        "scontrol": 'echo "$@" >> requeued',
    }
    for name, text in stand_ins.items():
        Path(name).write_text(f"#!/usr/bin/env bash\n{text}\n")
        Path(name).chmod(0o755)
    variables = {
        "PATH": f"{Path.cwd()}:{os.environ['PATH']}",
        "SLURM_JOB_ID": "7",
        "FAULT": "1:8:signal",
    }
    for finished in (False, True):
        script = ["bash", HERE.parents[1] / "scripts" / "train.sbatch", *args[1:]]
        job = subprocess.run(script, env=os.environ | variables, capture_output=True, text=True)
        assert job.returncode == 0 and json.loads(job.stdout)["finished"] is finished, job.stderr
        assert Path("requeued").read_text() == "requeue 7\n"
    assert_same_run(Path("run"), uninterrupted)


@pytest.mark.integration
@pytest.mark.parametrize(("cancelled", "interrupted"), [(True, "true"), (False, "false")])
def test_the_slurm_script_lets_a_cancelled_or_stopped_job_end(cancelled, interrupted):
    result = f'{{"finished": false, "interrupted": {interrupted}}}'
    cancel = "kill -TERM $$;" if cancelled else ""
    srun = f"srun() {{ {cancel} echo '{result}'; }}"
    script = f"{srun}; scontrol() {{ touch requeued; }}; . {HERE.parents[1]}/scripts/train.sbatch"
    subprocess.run(["bash", "-c", script], env=os.environ | {"SLURM_JOB_ID": "7"}, check=True)
    assert not Path("requeued").exists()


def test_the_rank_is_read_from_slurm(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "20")
    assert find_rank_info() is None  # in the batch script itself
    variables = {"STEP_NUM_TASKS": 20, "PROCID": 17, "LOCALID": 1, "NODEID": 2, "JOB_ID": 123456}
    variables |= {"STEP_TASKS_PER_NODE": "8(x2),4", "STEP_NODELIST": "gpu-a[03-04,09],b1"}
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert find_rank_info() == RankInfo(17, 20, 1, 4, "gpu-a03", 23456, hosts_store=False)
