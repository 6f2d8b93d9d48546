"""How a job ends: on a signal, with a rank that fails, and beside another job."""

import gc
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.support.jobs import FORK, Job, session_members, wait_until
from tests.support.recipes import metrics, shallow_recipe
from vlm import InputError, RunError, load_recipe, train_model, verify_layout
from vlm.data.workers import in_processes
from vlm.parallel.launch import launch
from vlm.parallel.signals import Stopped
from vlm.train.agreement import hardware_of_all
from vlm.weights.saving import latest_checkpoint

pytestmark = pytest.mark.slow
A_MINUTE = 60


@pytest.fixture
def endless(tmp_path):
    return load_recipe(shallow_recipe(tmp_path, "llama"), ["train.steps=100000", "train.checkpoint_every=100000"])


def assert_saved_its_last_step(run):
    last = latest_checkpoint(run / "checkpoints").step
    assert metrics(run, "step").flatten().tolist() == list(range(1, last + 1))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT], ids=lambda each: each.name)
@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to the parent", "to the group"])
def test_a_stop_signal_saves_and_exits(endless, send, number):
    with Job(endless, "tp=2") as job:
        job.wait_for_step(1)
        send(job.pid, number)
        assert job.exit_code() == 0, job.output
    assert job.output.count("Stopping for SIG") == 1
    assert_saved_its_last_step(job.run)


def signal_to_group(number):
    """In place of work that would take long."""
    os.killpg(0, number)
    time.sleep(10 * A_MINUTE)


def assert_stopped_quietly(job):
    assert job.exit_code(A_MINUTE) == 0, job.output
    assert "Stopping for SIG" in job.output and "Traceback" not in job.output


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT], ids=lambda each: each.name)
@pytest.mark.parametrize(
    "place", ["vlm.train.ranks.prepare", "vlm.train.ranks.hardware_of_all"], ids=["parent", "ranks"]
)
def test_a_stop_signal_during_start_up_exits_with_0(endless, monkeypatch, place, number):
    monkeypatch.setattr(place, lambda *_: signal_to_group(number))
    assert_stopped_quietly(Job(endless, "dp=2"))


def test_a_stop_signal_while_workers_read_the_data_exits_with_0(endless, monkeypatch):
    def prepare(*_):
        with in_processes(lambda *_: os.killpg(0, signal.SIGTERM) or time.sleep(0.1), None, range(10_000), 2) as done:
            list(done)

    gc.collect()  # or the job, which is forked, would collect an earlier test's process group
    monkeypatch.setattr("vlm.train.ranks.prepare", prepare)
    assert_stopped_quietly(Job(endless, "dp=1"))


def test_a_repeated_stop_signal_does_not_kill_a_job_on_its_way_out(endless, monkeypatch):
    monkeypatch.setattr("vlm.train.ranks.prepare", lambda *_: signal_to_group(signal.SIGTERM))
    monkeypatch.setattr("threading._shutdown", lambda: signal.raise_signal(signal.SIGTERM))
    assert_stopped_quietly(Job(endless, "dp=1"))


def test_a_stop_signal_to_one_starting_rank_stops_all(endless, monkeypatch):
    def signalling(store):
        if os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGTERM)
        return hardware_of_all(store)

    monkeypatch.setattr("vlm.train.ranks.hardware_of_all", signalling)
    assert_stopped_quietly(Job(endless, "dp=2"))


def test_a_stop_signal_in_the_middle_of_a_ranks_start_leaves_no_rank_behind(monkeypatch):
    started, start = [], FORK.Process.start

    def signalled(process):
        start(process)
        started.append(process)
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("multiprocessing.get_context", lambda _: FORK)
    monkeypatch.setattr("vlm.parallel.children.CAN_BLOCK_SIGNALS", False)  # as when another thread takes the signal
    monkeypatch.setattr(FORK.Process, "start", signalled)
    with pytest.raises(Stopped):
        launch(time.sleep, 2, A_MINUTE)
    assert [process.exitcode for process in started] == [-signal.SIGKILL]


def is_importing_torch(process):
    with suppress(psutil.Error):
        return any("libtorch" in each.path for each in process.memory_maps())


@pytest.mark.parametrize("who", [lambda it: [it], lambda it: it.children()], ids=["the command", "its fork server"])
def test_a_stop_signal_during_the_imports_exits_with_0(endless, tmp_path, who):
    endless.save(tmp_path / "recipe.yaml")
    command = [sys.executable, "-m", "vlm", "train", tmp_path / "recipe.yaml", "parallel.dp=2"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            wait_until(lambda: any(map(is_importing_torch, who(process))))
        finally:
            os.killpg(process.pid, signal.SIGTERM)
        errors = process.communicate()[1]
    assert (process.returncode, errors.count("Stopping for SIGTERM"), "Traceback" in errors) == (0, 1, False), errors


SIGNALS_AT_THE_FIRST_LIBRARY = """
import os, signal, sys

def signal_once(event, args, sent=[]):
    if event == "import" and args[0] in ("typer", "rich", "filelock", "psutil") and not sent:
        sent.append(os.kill(os.getpid(), signal.SIGTERM))

sys.addaudithook(signal_once)
from vlm.cli import main
main()
"""


@pytest.mark.parametrize(
    ("words", "code"), [("train", 0), ("--local_rank 0 train", 0), ("check", -signal.SIGTERM)], ids=str
)
def test_training_listens_for_stop_signals_before_any_library_loads(endless, tmp_path, words, code):
    endless.save(tmp_path / "recipe.yaml")
    command = [sys.executable, "-c", SIGNALS_AT_THE_FIRST_LIBRARY, *words.split(), tmp_path / "recipe.yaml"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=10 * A_MINUTE)
    assert (done.returncode, "Stopping for SIGTERM" in done.stderr) == (code, code == 0), done.stderr


def test_a_comparison_that_was_stopped_has_not_passed(endless, monkeypatch):
    monkeypatch.setattr("vlm.train.ranks.prepare", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(RunError, match="before it had a verdict"):
        verify_layout(endless)


def test_a_second_job_is_refused_and_ranks_die_with_the_first(endless):
    with Job(endless, "dp=2") as job:
        job.wait_for_step(1)
        with pytest.raises(InputError, match="Another job is training in"):
            train_model(endless)
        assert len(session_members(job.pid)) == 3
        os.kill(job.pid, signal.SIGKILL)
        assert job.exit_code(A_MINUTE) == -signal.SIGKILL


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def divide():
    return 1 / 0


@pytest.mark.parametrize(("fail", "message"), [(die, "Rank 2 was killed by SIGKILL"), (divide, "Rank 2 failed")])
def test_one_failing_rank_ends_the_job_with_its_own_error(endless, fail, message):
    job = Job(endless, "pp=2 tp=2", lambda number, rank: fail() if (number, rank) == (2, 2) else None)
    assert job.exit_code(A_MINUTE) == 1
    assert (job.output.count(message), job.output.count("Error: Rank")) == (1, 1)
    assert job.output.count("Traceback") == job.output.count("ZeroDivisionError") == ("failed" in message)


def test_a_script_needs_no_main_guard_and_survives_a_signal_to_its_group(endless, tmp_path):
    """Nothing is forked from the test here, so the ranks come from the fork server, which the signal kills."""
    endless.save(tmp_path / "recipe.yaml")
    (tmp_path / "script.py").write_text(
        "import vlm\nprint('started', flush=True)\nprint(vlm.train_model('recipe.yaml', ['parallel.tp=2']).finished)\n"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path, start_new_session=True, **pipes) as script:
        try:
            wait_until(lambda: len(metrics(tmp_path / "run", "step")) or script.poll() is not None)
        finally:
            os.killpg(script.pid, signal.SIGUSR1)
        output, errors = script.communicate()
    assert (script.returncode, output.split()) == (0, ["started", "False"]), errors
    assert "Traceback" not in errors
    wait_until(lambda: not session_members(script.pid), A_MINUTE)
    assert_saved_its_last_step(tmp_path / "run")


def test_a_run_saves_its_step_although_ctrl_c_has_ended_the_reader_of_its_messages(endless, tmp_path):
    """As in `vlm train ... 2>&1 | tee log`. Validation has a message for every step."""
    load_recipe(endless, ["data.valid_fraction=0.1", "train.valid_every=1"]).save(tmp_path / "recipe.yaml")
    command = [sys.executable, "-m", "vlm", "train", tmp_path / "recipe.yaml"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            next(line for line in process.stdout if b"validation loss" in line)
            process.stdout.close()
            process.send_signal(signal.SIGINT)
            assert process.wait(A_MINUTE) == 0
        finally:
            process.kill()
    assert_saved_its_last_step(tmp_path / "run")
