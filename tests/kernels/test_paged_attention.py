import pytest
import torch

from tests.support.kernels import interpreted, relative_error
from vlm.kernels.paged_attention import PageTable, reference_paged_attention

# Heads of queries, keys and values, the widths of keys and values, and the cap.
SHAPES = [(4, 4, 4, 16, 16, 0.0), (6, 2, 2, 24, 24, 0.0), (8, 4, 2, 8, 16, 3.0)]
LENGTHS, SCALE = [1, 150, 64, 7], 0.4


def case(heads, key_heads, value_heads, key_width, value_width, cap, device="cpu", dtype=torch.float32):
    """The arguments, and what the definition gives. Pages that no sequence holds are poisoned."""
    torch.manual_seed(0)
    q = torch.randn(len(LENGTHS), heads, key_width).to(dtype)
    keys, values = (torch.randn(300, *each).to(dtype) for each in ((key_heads, key_width), (value_heads, value_width)))
    keys[0] = values[0] = torch.nan
    pages, seats, expected = torch.zeros(6, 160, dtype=torch.int32), [4, 1, 5, 2], []
    for query, seat, length in zip(q.double(), seats, LENGTHS, strict=True):
        own = pages[seat, :length] = 1 + torch.randperm(299)[:length]
        k, v = (pool[own].double().repeat_interleave(heads // pool.shape[1], dim=1) for pool in (keys, values))
        scores = torch.einsum("hk,thk->ht", query, k) * SCALE
        expected.append(torch.einsum("ht,thv->hv", (cap * (scores / cap).tanh() if cap else scores).softmax(1), v))
    table = PageTable(*(each.to(device) for each in (pages, torch.tensor(seats), torch.tensor(LENGTHS))))
    return (q.to(device), keys.to(device), values.to(device), table, SCALE, cap), torch.stack(expected)


def fused(q, keys, values, table, scale, cap):
    from vlm.kernels.paged_attention.fused import attend

    return attend(q, keys, values, *table, scale, cap)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_reference_is_attention(shape):
    arguments, expected = case(*shape)
    assert relative_error(reference_paged_attention(*arguments), expected) < 1e-6


@interpreted
@pytest.mark.parametrize(("shape", "splits"), [(SHAPES[1], 1), (SHAPES[2], 2)])
def test_the_kernel_is_attention(shape, splits, monkeypatch):
    monkeypatch.setattr("vlm.kernels.paged_attention.fused.MOST_SPLITS", splits)  # one of them takes two turns
    arguments, expected = case(*shape)
    assert relative_error(fused(*arguments), expected) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("shape", [*SHAPES, (32, 8, 8, 128, 128, 0.0), (8, 2, 2, 256, 256, 0.0)])
def test_the_kernel_is_attention_on_a_gpu(shape, dtype, tolerance):
    arguments, expected = case(*shape, "cuda", dtype)
    assert relative_error(fused(*arguments), expected) < tolerance
