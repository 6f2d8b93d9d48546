from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_next import modeling_qwen3_next as qwen

from tests.support.compare import assert_same_tensors
from tests.support.kernels import interpreted, relative_error
from tests.support.models import text_example
from vlm.data.packing import group_examples, pack
from vlm.kernels import delta_rule as kernel

NAMES = ("q", "k", "v", "log_decay", "beta")
LENGTHS = (3, 1, 28, 32, 75, 2, 9)  # samples that start and end inside chunks, on their edges and across them


def boundaries(lengths):
    return pack(group_examples([text_example(length, 2) for length in lengths], share_prefix=False)).boundaries


def inputs(tokens, heads=3, key=6, value=10, forgetting=0.1):
    torch.manual_seed(0)
    q, k = (F.normalize(torch.randn(tokens, heads, key), dim=2) for _ in "qk")
    gates = -forgetting * torch.rand(tokens, heads), torch.rand(tokens, heads)
    return [q, k, torch.randn(tokens, heads, value), *gates]


def with_gradients(function, tensors):
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    out = function(*leaves)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return {"out": out.detach(), **dict(zip(NAMES, torch.autograd.grad(out, leaves, upstream), strict=True))}


def sample_by_sample(oracle, tensors, lengths):
    samples = zip(*(tensor[None].split(lengths, dim=1) for tensor in tensors), strict=True)
    outputs, states = zip(*(oracle(*sample, output_final_state=True) for sample in samples), strict=True)
    return torch.cat(outputs, dim=1)[0] * tensors[0].shape[2] ** 0.5, torch.cat(states)


@pytest.mark.parametrize("forgetting", [0.0, 0.1, 20.0])
@pytest.mark.parametrize("oracle", [qwen.torch_recurrent_gated_delta_rule, qwen.torch_chunk_gated_delta_rule])
def test_a_packed_stream_matches_transformers_on_each_sample(oracle, forgetting):
    tensors = inputs(sum(LENGTHS), forgetting=forgetting)
    ours = with_gradients(lambda *x: kernel.delta_rule(*x, boundaries(LENGTHS)), tensors)
    assert_same_tensors(ours, with_gradients(lambda *x: sample_by_sample(oracle, x, LENGTHS)[0], tensors))


def test_prefill_and_steps_reach_the_same_states():
    tensors, last = inputs(sum(LENGTHS)), torch.tensor(list(accumulate(LENGTHS))) - 1
    positions = boundaries(LENGTHS).positions
    expected, expected_states = sample_by_sample(qwen.torch_recurrent_gated_delta_rule, tensors, LENGTHS)
    torch.testing.assert_close(kernel.delta_prefill(*tensors, positions, last), (expected, expected_states))

    longer = positions[last] > 0
    _, before = kernel.delta_prefill(*tensors, positions, last[longer] - 1)
    stepped = kernel.delta_step(*(tensor[last[longer]] for tensor in tensors), before)
    torch.testing.assert_close(stepped, (expected[last[longer]], expected_states[longer]))


@interpreted
@pytest.mark.parametrize(("forgetting", "widths"), [(0.02, (72, 80)), (20.0, (6, 10))])
def test_the_interpreted_kernel_matches_transformers(forgetting, widths):
    lengths, oracle = (3, 64, 140), qwen.torch_recurrent_gated_delta_rule
    tensors, fused = (
        inputs(sum(lengths), 2, *widths, forgetting),
        torch.compile(kernel.fused_delta_rule, backend="aot_eager"),
    )
    ours = with_gradients(lambda *x: fused(*x, boundaries(lengths).groups), tensors)
    assert_same_tensors(ours, with_gradients(lambda *x: sample_by_sample(oracle, x, lengths)[0], tensors))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "key", "value"),
    [(torch.float32, 32, 64), (torch.bfloat16, 128, 128), (torch.bfloat16, 32, 64), (torch.float16, 48, 96)],
)
def test_the_gpu_matches_the_cpu(dtype, key, value):
    lengths = (3, 1, 60, 64, 700, 196)
    tensors, layout = inputs(sum(lengths), 8, key, value), boundaries(lengths)
    tensors[1] = F.normalize(tensors[1] + tensors[1][0], dim=2)  # keys that resemble each other, as real ones do
    tensors[:3] = [tensor.to(dtype) for tensor in tensors[:3]]
    actual = with_gradients(lambda *x: kernel.delta_rule(*x, layout.to("cuda")), [x.cuda() for x in tensors])
    expected = with_gradients(lambda *x: kernel.delta_rule(*x, layout), [x.double() for x in tensors])
    errors = {name: relative_error(actual[name], expected[name]) for name in expected}
    assert max(errors.values()) < (1e-4 if dtype == torch.float32 else 2e-2), errors
