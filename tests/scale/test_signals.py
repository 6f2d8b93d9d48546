"""How a job ends: on a signal, with a rank that fails, and beside another job."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.jobs import Job, session_members, wait_until
from tests.support.recipes import metrics, tiny_recipe
from vlm import InputError, load_recipe, train_model
from vlm.checkpoint.store import latest_checkpoint

A_MINUTE = 60


@pytest.fixture
def endless(tmp_path):
    return load_recipe(tiny_recipe(tmp_path, "llama"), ["train.steps=100000", "train.checkpoint_every=100000"])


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
