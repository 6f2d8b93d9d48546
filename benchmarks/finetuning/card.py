"""A side's use of the GPU, which it may share with others that wait."""

import gc

import torch

from benchmarks.finetuning.cases import METHODS
from benchmarks.finetuning.trial import Trial

GIB = 1 << 30
CONTEXT = 600 << 20  # what CUDA itself takes in a process
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
REHEARSAL_TOKENS = 4096  # in a micro-batch: enough for compilers to choose their kernels for large ones

true_memory = torch.cuda.mem_get_info


def claim(trial: Trial, shows_cap: bool = False) -> None:
    """Both sides size their work by the free memory, so they are shown what they would have if they were alone.

    Our planner reads a cap by itself. A peer must be shown it, as if the card were that small.
    """
    if not ON_GPU:
        return
    total, cap = true_memory()[1], METHODS[trial.case.method].cap_gib
    if cap:
        torch.cuda.set_per_process_memory_fraction(cap * GIB / total)
    room = cap * GIB if cap and shows_cap else total - CONTEXT
    torch.cuda.mem_get_info = lambda device=None: (room - torch.cuda.memory_reserved(), total)


def take_turn(trial: Trial) -> None:
    if trial.wait_for_turn:
        release()
        trial.wait_for_turn()
        if ON_GPU:
            free, total = true_memory()
            print(f"The sides that wait hold {(total - free - torch.cuda.memory_reserved()) / GIB:.0f} GiB.")


def release() -> None:
    """Gives back the cached memory, and forgets the peak."""
    gc.collect()
    if ON_GPU:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def synchronize() -> None:
    torch.get_device_module(DEVICE).synchronize()


def peak_gib() -> float:
    return round(torch.cuda.max_memory_allocated() / GIB, 1)


def name() -> str:
    return torch.cuda.get_device_name() if ON_GPU else "cpu"
