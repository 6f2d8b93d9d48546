"""What a rank's device can do, and how much memory its machine has."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from vlm.parallel.world import device_name
from vlm.weights.source import resolve_precision

# Dense 16-bit TFLOP/s with sums in fp32, by the words in a GPU's name. The first that fits counts.
PEAK_RATES = {
    **{"GB200": 2500, "B200": 2250, "H200 NVL": 835, "G?H200": 989, "H100 NVL": 835, "H100 PCIe": 756, "H100": 989},
    **{"A100": 312, "A40": 150, "A10": 125, "L40S": 362, "L40": 181, "L4": 121, "V100-SXM2": 125, "T4": 65},
    **{"RTX A6000": 155, "RTX 5090$": 210, "RTX 4090$": 165, "RTX 3090$": 71, "MI300X": 1307},
}


@dataclass(frozen=True)
class Hardware:
    name: str
    is_gpu: bool
    has_bf16: bool
    has_float8: bool
    has_fp16: bool = False  # at a higher speed than fp32

    @classmethod
    def current(cls) -> "Hardware":
        is_gpu = torch.cuda.is_available()
        device = torch.device("cuda" if is_gpu else "cpu")
        generation = torch.cuda.get_device_capability() if is_gpu else (0, 0)
        has_bf16 = resolve_precision("auto", device) == "bf16"
        return cls(device_name(device), is_gpu, has_bf16, generation >= (8, 9), generation >= (7, 0))


def peak_rate(gpu: str, precision: str) -> float | None:
    """In FLOP/s, if it is known."""
    rate = next((rate for words, rate in PEAK_RATES.items() if re.search(rf"\b{words}\b", gpu)), None)
    if rate is None or precision == "fp32" or re.search("MIG|Laptop", gpu):
        return None
    return rate * 1e12 * (2 if precision == "fp8" else 1)


MEMBERSHIP, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def host_memory() -> int:
    """In bytes. A container or a Slurm job sees all of the machine's, but is killed at its control group's limit."""
    limits = [psutil.virtual_memory().total]
    for file in _limit_files():
        with suppress(OSError, ValueError):  # a group without a limit says `max`
            limits.append(int(file.read_text()))
    return min(limits)


def _limit_files() -> Iterator[Path]:
    """Of this process's group and of those above it, in both versions of control groups."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:
                yield GROUPS / folder / "memory.max"
            elif "memory" in controllers.split(","):
                yield GROUPS / "memory" / folder / "memory.limit_in_bytes"
