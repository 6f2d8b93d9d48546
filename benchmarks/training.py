"""Times our training step beside transformers + Liger on one GPU, and writes results.json.

python -m benchmarks.training [WORKLOAD ...] [--profile]

Each case has a process of its own. Those with the same decoder compile at once, and then they are timed one at a time.
"""

import argparse
import gc
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import groupby
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

from benchmarks import product
from benchmarks.results import RESULTS, Result, save
from benchmarks.workloads import TIMED_STEPS, WARM_UP_STEPS, WORKLOADS
from vlm.kernels.allocator import tune_allocator
from vlm.parallel.world import joined
from vlm.recipe.schema import ParallelSection
from vlm.weights.source import describe_model

STEPS = WARM_UP_STEPS + TIMED_STEPS
SETTINGS = {  # the largest come last, when the other processes have left the GPU
    "vlm-1b": ("peer", "bf16", "fp8", "default"),
    "vqa-1b": ("peer", "bf16"),
    "llama-1b": ("peer", "bf16", "fp8"),
    "llava-7b-align": ("peer", "bf16", "fp8"),
    "llava-7b": ("peer", "bf16"),
}


class Case(NamedTuple):
    workload: str
    setting: str


def run_ours(case: Case, wait_for_turn: Callable[[], None], profile: bool) -> Result:
    workload = WORKLOADS[case.workload]
    few = replace(workload, samples=workload.samples // 16, samples_per_image=1 if workload.images else None)
    with joined(ParallelSection()) as world:
        compile_seconds = product.rehearse(few, case.setting, world)
        wait_for_turn()
        trainer = product.build(workload, product.recipe_for(workload, case.setting), world)
        with closing(trainer.loader):
            seconds = product.time_steps(trainer, STEPS)
            if profile:
                print(*case, product.profile_step(trainer, STEPS + 1), sep="\n")
        train = trainer.job.recipe.train
        settings = {"precision": train.precision, "optimizer_state": train.optimizer_state, **vars(trainer.plan)}
        return {"seconds": seconds, "compile_seconds": round(compile_seconds), **settings}


def run_peer(case: Case, wait_for_turn: Callable[[], None]) -> Result:
    from benchmarks import peer

    tune_allocator(torch.device("cuda"))
    workload = WORKLOADS[case.workload]
    small, whole = (describe_model(product.recipe_for(workload, "bf16", small).model).config for small in (True, False))
    peer.time_steps(replace(workload, samples=2), small, steps=1)
    wait_for_turn()
    return {"seconds": peer.time_steps(workload, whole, STEPS), "micro_batch": workload.peer_micro_batch}


def work(case: Case, parent: Connection, profile: bool) -> None:
    def wait_for_turn() -> None:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        print(time.strftime("%X"), *case, "is ready", flush=True)
        parent.send("ready")
        parent.recv()

    result = run_peer(case, wait_for_turn) if case.setting == "peer" else run_ours(case, wait_for_turn, profile)
    rate = WORKLOADS[case.workload].tokens / median(result["seconds"][WARM_UP_STEPS:])
    peak, device = torch.cuda.max_memory_allocated() / 2**30, torch.cuda.get_device_name()
    parent.send(result | {"tokens_per_s": round(rate), "peak_gib": round(peak, 1), "device": device})


def measure(cases: Iterable[Case], profile: bool) -> Iterator[tuple[Case, Result]]:
    """A case that fails prints its error and is left out."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "3")
    spawn, workers = get_context("spawn"), {}
    for case in cases:
        pipe, childs_end = spawn.Pipe()
        workers[case] = spawn.Process(target=work, args=(case, childs_end, profile)), pipe
        workers[case][0].start()
        childs_end.close()
    for _, pipe in workers.values():
        with suppress(EOFError):
            pipe.recv()
    for case, (process, pipe) in workers.items():
        result = None
        with suppress(EOFError, ConnectionError):
            pipe.send("go")
            result = pipe.recv()
        process.join()
        print(time.strftime("%X"), *case, result or "failed", flush=True)
        if result:
            yield case, result


def table(results: dict[Case, Result]) -> list[Result]:
    """One row for each workload and precision. The recipe's defaults, which keep fp32 state, join the row for bf16."""
    rows = []
    for (workload, setting), ours in results.items():
        if setting in ("bf16", "fp8") and (peer := results.get(Case(workload, "peer"))):
            theirs = {f"peer_{key}": peer[key] for key in ("tokens_per_s", "peak_gib", "micro_batch")}
            if setting == "bf16" and (default := results.get(Case(workload, "default"))):
                ours = ours | {f"fp32_state_{key}": default[key] for key in ("tokens_per_s", "peak_gib")}
            rows.append({"workload": workload, **{key: ours[key] for key in ours if key != "seconds"}, **theirs})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"default: {' '.join(SETTINGS)}")
    parser.add_argument("--out", type=Path, default=RESULTS)
    parser.add_argument("--profile", action="store_true", help="also print the kernels of one more step of ours")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(SETTINGS):
        parser.error(f"there is no workload {unknown.pop()}; choose from {', '.join(SETTINGS)}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")

    names = [name for name in SETTINGS if name in (arguments.workloads or SETTINGS)]
    cases = [Case(name, setting) for name in names for setting in SETTINGS[name]]
    results: dict[Case, Result] = {}
    for _, together in groupby(cases, lambda case: WORKLOADS[case.workload].decoder):  # all would not fit on one card
        for case, result in measure(together, arguments.profile):
            results[case] = result
            save(table(results), arguments.out)
    for row in table(results):
        print(
            "{workload:15} {precision:4} {tokens_per_s:8,} tokens/s, {0:.2f} times the peer's "
            "{peer_tokens_per_s:,}; {peak_gib} GiB against {peer_peak_gib}".format(
                row["tokens_per_s"] / row["peer_tokens_per_s"], **row
            )
        )
    raise SystemExit(any(case not in results for case in cases))


if __name__ == "__main__":
    main()
