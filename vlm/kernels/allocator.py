"""How the memory allocators are set up, and how they fail."""

import ctypes
import os
import platform

import torch

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from malloc.h


def tune_allocator(device: torch.device) -> None:
    """Suits the allocator to steps that free and take the same memory again and again, in ever new lengths."""
    if device.type == "cuda" and os.environ.keys().isdisjoint({"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}):
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")  # or gaps grow between allocations
    if platform.libc_ver()[0] == "glibc":
        # It would hand every large tensor or image back to the system, and the next step would fault each page in anew.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def is_out_of_memory(error: Exception) -> bool:
    """PyTorch has a type for it only where its GPU allocator is the one that fails."""
    signs = ("DefaultCPUAllocator", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)


def gpu_memory(device: torch.device) -> float:
    """All the bytes that this process could have, with those that it has."""
    (free, total), share = torch.cuda.mem_get_info(device), torch.cuda.get_per_process_memory_fraction(device.index)
    return min(free + torch.cuda.memory_reserved(device), share * total)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Only a copy from pinned memory is sure not to wait for a GPU."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
