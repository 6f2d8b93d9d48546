"""Gloo ranks forked from the test process, which is ten times faster than starting them."""

import gc
import multiprocessing
import pickle
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch._dynamo  # imported lazily otherwise, by every rank of every test
import torch.distributed as dist

PATIENCE = 300  # seconds, after which the ranks count as hung

if not torch.cuda.is_available():
    # Autograd counts devices once. After any torch.compile it finds a fake GPU, starts a thread, and refuses forks.
    torch.ones((), requires_grad=True).backward()


def run_ranks(function, world, *args):
    """Calls `function(*args)` on each rank, inside a process group, and returns their results."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=_main, args=(function, args, rank, world, folder)) for rank in range(world)]
        gc.freeze()  # a rank that collected an earlier test's process group would wait for threads that it lacks
        for process in ranks:
            process.start()
        gc.unfreeze()
        try:
            running = {process.sentinel: process for process in ranks}
            while running:
                ended = wait(running, PATIENCE)
                assert ended, "the ranks hang"
                for process in map(running.pop, ended):
                    process.join()
                    assert process.exitcode == 0, "\n".join(map(Path.read_text, sorted(folder.glob("*.error"))))
        finally:
            for process in ranks:
                process.kill()
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(world)]


def _main(function, args, rank, world, folder):
    try:
        store = dist.FileStore(str(folder / "store"), world)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timedelta(seconds=PATIENCE))
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(*args)))
        dist.barrier()
    except BaseException:
        (folder / f"{rank}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
        raise SystemExit(1) from None
