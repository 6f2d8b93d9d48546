"""Ranks that a launcher starts, and the trackers."""

import os
import signal
import socket
import subprocess
import sys
import threading
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from torch.distributed import TCPStore

from tests.support.jobs import FORK
from tests.support.ranks import PATIENCE
from tests.support.recipes import metrics, shallow_recipe
from tests.support.runs import KEYS, train_on
from vlm import InputError, load_recipe, train_model
from vlm.cli import main
from vlm.parallel.cluster import first_host, launched_as, meet
from vlm.recipe.presets import ROOT
from vlm.train.job import prepare
from vlm.train.trainer import Trainer

pytestmark = pytest.mark.slow


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.fixture
def recipe_file(tmp_path):
    shallow_recipe(tmp_path, "llama").save(tmp_path / "recipe.yaml")
    return tmp_path / "recipe.yaml"


def assert_trained_like_one_process(recipe_file, layout):
    run = recipe_file.with_name("run")
    parallel = load_recipe(run / "recipe.yaml").parallel
    assert (parallel.dp, parallel.tp) == layout
    alone = train_model(recipe_file, [f"output={run}-alone"]).output
    np.testing.assert_allclose(metrics(run, *KEYS), metrics(alone, *KEYS), rtol=1e-4)


def test_two_torchrun_nodes_train_like_one_process(recipe_file):
    env = os.environ | {"NODES": "2", "RANKS_PER_NODE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    env |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}", "GLOO_SOCKET_IFNAME": "lo"}
    command = ["bash", ROOT / "launch" / "cluster" / "torchrun.sh", recipe_file]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    nodes = [subprocess.Popen(command, env=env | {"NODE_RANK": rank}, **pipes) for rank in "01"]
    try:
        output = "".join(node.communicate(timeout=PATIENCE)[0] for node in nodes)
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0], output
    assert output.count("Done.") == 1
    assert_trained_like_one_process(recipe_file, (2, 1))


def test_restarted_ranks_meet_again_and_see_nothing_of_their_last_start(monkeypatch):
    """torchrun keeps its store, and counts a restart only on the node whose rank failed."""
    agent = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(agent.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}

    def start(rank, restarts):
        own = {"RANK": str(rank), "WORLD_SIZE": "2", "TORCHELASTIC_RESTART_COUNT": str(restarts)}
        monkeypatch.setattr(os, "environ", shared | own)
        monkeypatch.setattr("vlm.parallel.cluster._store", None)
        return meet()

    assert [start(rank, 0).add("arrivals", 1) for rank in (0, 1)] == [1, 2]
    assert [start(rank, restarts=rank).add("arrivals", 1) for rank in (0, 1)] == [1, 2]


def srun(tasks, log, *arguments):
    """Forks `vlm` with the variables that srun gives its tasks. Returns their exit codes."""
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "127.0.0.[1-2]"}
    step |= {"SLURM_STEP_NUM_TASKS": str(tasks), "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}

    def task(rank):
        os.environ.update(step, SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank))
        sys.stdout = sys.stderr = log.open("a", buffering=1)
        sys.argv = ["vlm", *map(str, arguments)]
        main()

    processes = [FORK.Process(target=task, args=(rank,)) for rank in range(tasks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(PATIENCE)
        process.kill()
    return [process.exitcode for process in processes]


def test_sruns_tasks_become_ranks(recipe_file, tmp_path):
    """The deepspeed launcher puts --local_rank before the command."""
    codes = srun(2, tmp_path / "log", "--local_rank=0", "train", recipe_file, "parallel.tp=2")
    assert codes == [0, 0], (tmp_path / "log").read_text()
    assert_trained_like_one_process(recipe_file, (1, 2))


@pytest.mark.parametrize(
    ("override", "message"),
    [("train.lrr=1", "Did you mean lr?"), ("data.train=missing.txt", "missing.txt"), ("parallel.tp=2", "started 3")],
)
def test_bad_input_is_shown_once(recipe_file, tmp_path, override, message):
    assert srun(3, tmp_path / "log", "train", recipe_file, override) == [2, 2, 2]
    [line] = (tmp_path / "log").read_text().splitlines()
    assert message in line


@pytest.mark.parametrize("stopped", [[0], [1], [0, 1]], ids=str)
def test_a_stop_signal_to_ranks_that_read_the_data_stops_all(recipe_file, tmp_path, monkeypatch, stopped):
    def signalled(*args):
        if launched_as()[0] in stopped:
            signal.raise_signal(signal.SIGTERM)
        return prepare(*args)

    monkeypatch.setattr("vlm.train.ranks.prepare", signalled)
    for module in ("vlm.cli", "vlm.train.agreement"):  # a busy machine may take longer to read the data
        monkeypatch.setattr(f"{module}.TIME_TO_STOP", timedelta(minutes=2))
    assert srun(2, tmp_path / "log", "train", recipe_file) == [0, 0], (tmp_path / "log").read_text()
    assert "Stopping for SIGTERM" in (tmp_path / "log").read_text()
    assert not (tmp_path / "run").exists()


def test_a_stop_signal_ends_the_wait_for_a_rank_that_never_comes(recipe_file, tmp_path, monkeypatch):
    def signalled():
        os.environ["WORLD_SIZE"] = "3"
        threading.Timer(1, os.kill, [os.getpid(), signal.SIGTERM]).start()
        return meet()

    monkeypatch.setattr("vlm.train.ranks.meet", signalled)
    monkeypatch.setattr("vlm.cli.TIME_TO_STOP", timedelta(seconds=1))
    assert srun(2, tmp_path / "log", "train", recipe_file) == [0, 0], (tmp_path / "log").read_text()


@pytest.mark.parametrize("failing", [0, 2])
def test_a_raising_rank_is_shown_and_not_its_neighbours(recipe_file, tmp_path, monkeypatch, failing):
    train = Trainer.train
    monkeypatch.setattr(Trainer, "train", lambda *args: 1 / 0 if launched_as()[0] == failing else train(*args))
    assert srun(3, tmp_path / "log", "train", recipe_file) == [1, 1, 1]
    output = (tmp_path / "log").read_text()
    assert (output.count(f"Rank {failing} failed"), output.count("Traceback")) == (1, 1)


@pytest.mark.parametrize(
    "variables",
    [{"SLURM_NTASKS": "8"}, {"SLURM_STEP_NUM_TASKS": "1"}, {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PTY_PORT": "1"}],
    ids=["a batch script", "one task", "a shell"],
)
def test_not_everything_under_slurm_is_a_rank(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", {"SLURM_PROCID": "0", **variables})
    assert launched_as() is None


@pytest.mark.parametrize(
    ("nodes", "first"), [("a,b", "a"), ("gpu[03-05,09],login", "gpu03"), ("r[1,4]n[07-09]-ib", "r1n07-ib")]
)
def test_the_first_of_slurms_nodes(nodes, first):
    assert first_host(nodes) == first


def test_tensorboard_gets_each_step_once(recipe_file, tmp_path):
    pytest.importorskip("tensorboard")
    from tensorboard.backend.event_processing import event_accumulator as events

    recipe = load_recipe(recipe_file, ["train.trackers=[tensorboard]", "train.checkpoint_every=1"])
    run = train_on(recipe, "dp=2", until=2).output
    (run / "checkpoints" / "step-000002" / "manifest.json").unlink()
    train_on(recipe, "dp=1")
    logged = events.EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    np.testing.assert_allclose([(each.step, each.value) for each in logged], metrics(run, "step", "loss"), rtol=1e-6)


def test_a_missing_tracker_is_named_before_training(recipe_file, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match="pip install wandb"):
        train_model(recipe_file, ["train.trackers=[wandb]"])
    assert not (tmp_path / "run").exists()
