from types import SimpleNamespace

import pytest
import torch
from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward

from tests.support.kernels import relative_error
from tests.support.models import text_example
from vlm.data.packing import group_examples, pack
from vlm.kernels import capped_attention as kernel

SCALE, CAP = 0.7, 3.0  # low, so that the cap bends most scores


def boundaries(lengths):
    return pack(group_examples([text_example(length, 2) for length in lengths], share_prefix=False)).boundaries


def gemma2(q, k, v):
    mask = torch.full((len(q), len(q)), -torch.inf).triu(1)
    by_head = (x.transpose(0, 1)[None] for x in (q, k, v))
    module = SimpleNamespace(num_key_value_groups=1, training=False)
    return eager_attention_forward(module, *by_head, mask, scaling=SCALE, softcap=CAP)[0][0]


@pytest.mark.parametrize(
    ("device", "dtype", "key", "tolerance"),
    [
        ("cpu", torch.float32, 16, 1e-5),
        pytest.param("cuda", torch.float32, 16, 1e-5, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, 32, 2e-2, marks=pytest.mark.gpu),
    ],
)
def test_a_packed_stream_matches_gemma2_on_each_sample(device, dtype, key, tolerance):
    torch.manual_seed(0)
    lengths = [3, 1, 60, 64, 530, 9]
    *tensors, upstream = (torch.randn(sum(lengths), 3, width).to(dtype) for width in (key, key, 32, 32))
    ours = [x.to(device, copy=True).requires_grad_() for x in tensors]
    theirs = [x.to(torch.float32, copy=True).requires_grad_() for x in tensors]
    out = kernel.capped_attention(*ours, boundaries(lengths).to(device), SCALE, CAP)
    expected = torch.cat([gemma2(*sample) for sample in zip(*(x.split(lengths) for x in theirs), strict=True)])
    out.backward(upstream.to(device))
    expected.backward(upstream.float())
    assert relative_error(out, expected) < tolerance
    for actual, wanted in zip(ours, theirs, strict=True):
        assert relative_error(actual.grad, wanted.grad) < tolerance


def test_a_tile_is_no_larger_in_a_longer_stream():
    def largest(samples):
        layout, x = boundaries([100] * samples), torch.ones(1, 100 * samples, 2)
        return max(weights.numel() for *_, weights in kernel._tiles(x, x, layout.visible_until, layout.groups, CAP))

    assert largest(64) == largest(16) < 200**2
