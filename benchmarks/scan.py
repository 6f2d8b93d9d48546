"""Times Mamba's selective scan on a GPU, with its gate, D and softplus: python benchmarks/scan.py"""

import argparse
import math

import torch
from triton.testing import do_bench

from vlm.kernels.scan import selective_scan


def measure(batch: int, length: int, channels: int, state: int) -> tuple[float, float]:
    """Median milliseconds of the forward pass, and of forward and backward, in bf16. The L2 cache is cleared first."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        x, delta, gate, d_out = (torch.randn(batch * length, channels, dtype=torch.bfloat16) for _ in range(4))
        B, C = (torch.randn(batch * length, state, dtype=torch.bfloat16) for _ in range(2))
        delta_bias = torch.empty(channels).uniform_(math.log(0.001), math.log(0.1))
        A, D = -torch.arange(1.0, state + 1).repeat(channels, 1), torch.ones(channels)
        positions = torch.arange(length, dtype=torch.int32).repeat(batch)
    inputs = [each.requires_grad_() for each in (x, delta, delta_bias, A, B, C, D, gate)]

    def forward() -> torch.Tensor:
        return selective_scan(*inputs, positions)

    def both() -> None:
        torch.autograd.grad(forward(), inputs, d_out)

    return do_bench(forward, rep=300, return_mode="median"), do_bench(both, rep=300, return_mode="median")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"batch": 8, "length": 2048, "channels": 2048, "state": 16}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    forward_ms, both_ms = measure(**vars(parser.parse_args()))
    print(f"{torch.cuda.get_device_name()}: forward {forward_ms:.2f} ms, forward and backward {both_ms:.2f} ms")
