"""Products with an epilogue, against autograd in float64."""

import sys

import pytest
import torch
import torch.nn.functional as F
from transformers.activations import ACT2FN

import vlm.kernels.gemm as module
from tests.support.kernels import relative_error
from vlm.kernels.gemm import fused_gemm, has_kernel
from vlm.kernels.gemm.reference import EPILOGUES

pytestmark = pytest.mark.slow
BF16, E4M3, E5M2 = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2
USES = [  # the epilogue, the types of a and b, and whether b is transposed in memory
    ("keep", BF16, BF16, True),
    ("add", BF16, BF16, False),
    ("gelu_tanh", BF16, BF16, False),
    ("quick_gelu", BF16, BF16, False),
    ("swiglu", BF16, BF16, False),
    ("swiglu_gradient", BF16, BF16, True),
    ("add", E4M3, E4M3, False),
    ("add", E5M2, E4M3, False),
    ("swiglu", E4M3, E4M3, False),
    ("swiglu_gradient", E5M2, E4M3, False),
]


def name_of(use):
    return "-".join(map(str, use)).replace("torch.", "")


def exactly(epilogue, first, *others):
    if not others:
        return [ACT2FN[{"keep": "linear", "gelu_tanh": "gelu_pytorch_tanh"}.get(epilogue, epilogue)](first)]
    if epilogue == "add":
        return [first + others[0]]
    if epilogue == "swiglu":
        return [F.silu(first) * others[0], first, others[0]]
    return torch.func.vjp(lambda gate, up: F.silu(gate) * up, *others)[1](first)


def check(use, m, n, k, rank, device):
    epilogue, a_type, b_type, transposed = use
    generator, (_, products, reads, _) = torch.Generator(device).manual_seed(0), EPILOGUES[epilogue]

    def draw(*shape, dtype=BF16, size=1.0):
        return (size * torch.randn(shape, generator=generator, device=device)).to(dtype)

    scales = None if a_type == BF16 else torch.tensor([2.0**-4, 2.0**-5][:products], device=device)
    size = k**-0.5 * (1 if scales is None else 16)
    b = [draw(k, n, size=size).T if transposed else draw(n, k, dtype=b_type, size=size) for _ in range(products)]
    a, reads = draw(m, k, dtype=a_type), [draw(m, n) for _ in range(reads)]
    low, factors = draw(m, rank), [draw(rank, n, size=size * (k / max(rank, 1)) ** 0.5).T for _ in b]
    results = fused_gemm(epilogue, a, b, reads, scales, [low, *factors] if rank else [])
    if scales is not None:
        *results, largest = results
        assert largest.tolist() == [float(each.abs().max()) for each in results]
    a, b = torch.cat([a.double(), low], 1), [torch.cat([each.double(), factors[i]], 1) for i, each in enumerate(b)]
    exact = [a @ each.T * (1 if scales is None else scales[i]) for i, each in enumerate(b)]
    for actual, expected in zip(results, exactly(epilogue, *exact, *(each.double() for each in reads)), strict=True):
        assert relative_error(actual, expected) < 6e-3
        assert (actual - expected).abs().max() < 0.03 * expected.abs().max()


@pytest.mark.parametrize("use", USES, ids=name_of)
def test_the_reference_is_right(use):
    for rank in (0, 5):
        check(use, 37, 48, 80, rank, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("use", USES, ids=name_of)
def test_the_kernel_is_right(use):
    if not has_kernel(torch.device("cuda", 0)):
        pytest.skip("needs Hopper")
    for shape in [(1, 16, 16), (128, 256, 64), (1001, 784, 208), (2400, 5008, 1040)]:  # the last has several bands
        for rank in (0, 4, 32, 72):
            check(use, *shape, rank, "cuda")


@pytest.mark.parametrize("use", [*USES, ("exponentials", BF16, BF16, False)], ids=name_of)
def test_the_kernel_builds(use):
    pytest.importorskip("cuda.bindings")
    from vlm.kernels.gemm.launch import machine_code

    assert machine_code(*use, rank_slices=int(use[0] != "exponentials")).startswith(b"\x7fELF")


def test_a_hopper_that_cannot_build_the_kernel_says_so(monkeypatch, warnings):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.delattr(module, "launch", raising=False)
    monkeypatch.setitem(sys.modules, "vlm.kernels.gemm.launch", None)
    assert not module._builds_for.__wrapped__(torch.device("cuda"))
    assert "cuBLAS runs, and is slower" in warnings[0]
