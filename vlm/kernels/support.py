"""Whether a Triton kernel can run, with one warning when a GPU has to do without it."""

import os
import shutil
from functools import cache
from importlib.util import find_spec

import torch

from vlm.console import warn_once


@torch.compiler.assume_constant_result
def use_triton(kernel: str, device: torch.device, dtype: torch.dtype, obstacle: str | None = None) -> bool:
    """`obstacle` names something about the inputs that this kernel does not take."""
    if device.type != "cuda":
        return False
    obstacle = obstacle or ("float64" if dtype == torch.float64 else _missing(device))
    if obstacle:
        warn_once(f"The fast path for {kernel} does not work with {obstacle}. Plain PyTorch runs, and is slower.")
    return not obstacle


@cache
def _missing(device: torch.device) -> str | None:
    if find_spec("triton") is None:
        return "a PyTorch that lacks Triton"
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        return "a machine that lacks a C compiler, which Triton needs"
    if torch.version.hip or torch.cuda.get_device_capability(device)[0] < 8:
        return "a GPU other than NVIDIA's Ampere and later"
    return None
