"""Packed attention against each sample's own dense attention in float64."""

import inspect
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import vlm.kernels.attention as module
from tests.kernels import mock_flash_attn
from tests.support.kernels import interpreted, relative_error
from vlm.batch import Example
from vlm.data.packing import Group, pack, place
from vlm.kernels.attention import Spans, attention, backends, fused_attention, reference, span_attention

# Rows past the end divide by zero, and are never used.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")]

# A number is a sample. A tuple is a shared prefix, and the samples that continue it.
LAYOUTS = {
    "ragged": [5, 1, 140, 3, 3, 70],
    "rows": [48, 48, 48],
    "shared": [7, (70, 9, 1, 30), (3, 2, 2), 20],
    "long continuations": [(40, 150, 130, 5)],
}
GPU_LAYOUTS = LAYOUTS | {"cudnn rows": [512, 512, 512], "large": [1300, (576, *[24] * 8), 1, 777, (1100, 300, 500)]}


def groups_of(layout):
    def group(prefix, *tails):
        return Group(tuple(Example(*np.zeros((2, prefix + tail), np.int64)) for tail in tails), prefix)

    return [group(*each) if isinstance(each, tuple) else group(0, each) for each in layout]


def inputs_for(groups, heads, kv_heads, size, device="cpu", dtype=torch.float32):
    """q, k, v and the output's gradient."""
    generator, length = torch.Generator().manual_seed(0), sum(group.size for group in groups)
    tensors = [torch.randn(length, count, size, generator=generator) for count in (heads, kv_heads, kv_heads, heads)]
    return [each.to(device, dtype).requires_grad_() for each in tensors]


def separately(q, k, v, groups, scale, cap):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    out = torch.zeros_like(q)
    for _, rows in place(groups):
        rows = torch.from_numpy(rows).to(q.device)
        scores = torch.einsum("ihd,jhd->hij", q[rows], k[rows]) * scale
        scores = cap * (scores / cap).tanh() if cap else scores
        weights = scores.masked_fill(rows[None, :] > rows[:, None], -torch.inf).softmax(-1)
        out = out.index_copy(0, rows, torch.einsum("hij,jhd->ihd", weights, v[rows]))
    return out


def check(layout, shape, device="cpu", dtype=torch.float32, attend=attention, cap=0.0):
    groups, scale = groups_of(layout), 1.3 * shape[2] ** -0.5
    *qkv, grad = inputs_for(groups, *shape, device, dtype)
    out = attend(*qkv, pack(groups).boundaries.to(device), scale)
    exact = [x.detach().double().requires_grad_() for x in qkv]
    expected = separately(*exact, groups, scale, cap)
    actual_all = out, *torch.autograd.grad(out, qkv, grad)
    expected_all = expected, *torch.autograd.grad(expected, exact, grad.double())
    for name, actual, wanted in zip(("out", "dq", "dk", "dv"), actual_all, expected_all, strict=True):
        assert relative_error(actual, wanted) < (1e-5 if dtype == torch.float32 else 1e-2), name


@pytest.fixture
def triton_on_cpu(monkeypatch):
    monkeypatch.setattr(module, "use_triton", torch.compiler.assume_constant_result(lambda *_: True))


@pytest.mark.parametrize("shape", [(4, 4, 8), (6, 2, 16)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_reference_matches_separate_samples(layout, shape):
    check(LAYOUTS[layout], shape)


def test_changing_one_sample_leaves_the_next_alone():
    groups = groups_of([9, 6])
    q, k, v, _ = inputs_for(groups, 2, 1, 8)
    changed = [torch.cat([x[:9] + 1, x[9:]]) for x in (q, k, v)]
    before, after = (attention(*each, pack(groups).boundaries, 1.0) for each in ((q, k, v), changed))
    assert torch.equal(before[9:], after[9:])
    assert not torch.allclose(before[:9], after[:9])


@interpreted
@pytest.mark.parametrize(
    ("layout", "shape"), [("ragged", (2, 2, 16)), ("shared", (3, 1, 24)), ("long continuations", (1, 1, 16))]
)
def test_interpreted_kernels_match_separate_samples(triton_on_cpu, layout, shape):
    check(LAYOUTS[layout], shape)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=interpreted), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_capped_scores(device):
    check([5, 40], (2, 1, 16), device, attend=partial(fused_attention, cap=2.0), cap=2.0)


@interpreted
def test_one_compiled_graph_serves_every_layout(triton_on_cpu):
    compiled = torch.compile(attention, backend="aot_eager", fullgraph=True)

    def attend(q, k, v, boundaries, scale):
        for tensor in (q, k, v, *boundaries[:4]):
            torch._dynamo.mark_dynamic(tensor, 0)
        return compiled(q, k, v, boundaries, scale)

    with torch._dynamo.config.patch(error_on_recompile=True):
        for layout in ([5, 9, 4], [20], [(6, 2, 3), 4]):
            check(layout, (2, 1, 16), attend=attend)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((8, 2, 64), torch.bfloat16),
        ((9, 3, 64), torch.bfloat16),
        ((2, 2, 128), torch.bfloat16),
        ((4, 2, 80), torch.bfloat16),
        ((2, 1, 256), torch.bfloat16),
        ((4, 2, 16), torch.float32),
    ],
)
def test_gpu_matches_separate_samples(shape, dtype):
    for layout in GPU_LAYOUTS.values():
        check(layout, shape, "cuda", dtype)


@pytest.fixture
def older_card(monkeypatch):
    monkeypatch.setattr(module, "use_triton", lambda *_: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_card_without_our_kernels_gives_pytorchs_only_what_it_takes(older_card, monkeypatch, device, dtype):
    """The conditions are those of `can_use_mem_efficient_attention` in PyTorch's sdp_utils.cpp."""
    attend = reference.scaled_dot_product_attention

    def efficient(q, k, v, *args, **options):
        assert (k.shape[1], q.shape[3] % 8, q.dtype) == (q.shape[1], 0, torch.float32)
        return attend(q, k, v, *args, **options)

    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(reference, "scaled_dot_product_attention", efficient)
    for layout in LAYOUTS.values():
        check(layout, (6, 2, 10), device, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [lambda n: [n], lambda n: [(64, n // 2, n // 2)]], ids=["plain", "shared"])
def test_memory_is_linear_on_a_card_without_our_kernels(older_card, layout):
    def peak(length):
        groups = groups_of(layout(length))
        *qkv, grad = inputs_for(groups, 8, 2, 64, "cuda")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        attention(*qkv, pack(groups).boundaries.to("cuda"), 1.0).backward(grad)
        return torch.cuda.max_memory_allocated() - before

    assert peak(16384) < 5 * peak(4096)


@pytest.fixture
def flash(monkeypatch):
    monkeypatch.setattr(module, "choose", lambda *args: backends.Flash(groups=args[3], scale=args[5]))
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: self)


@pytest.fixture
def flash_attn():
    return pytest.importorskip("flash_attn.flash_attn_interface", exc_type=ModuleNotFoundError)


@pytest.mark.gpu
def test_pytorchs_flash_attention_matches_separate_samples(flash, monkeypatch):
    monkeypatch.setattr(backends, "_flash_attn", lambda: None)
    check(LAYOUTS["ragged"], (8, 2, 64), "cuda", torch.bfloat16)


@pytest.mark.gpu
def test_flash_attn_matches_separate_samples(flash, flash_attn):
    check(LAYOUTS["ragged"], (8, 2, 64), "cuda", torch.bfloat16)


@pytest.mark.parametrize("shape", [(4, 4, 8), (6, 2, 16)])
@pytest.mark.parametrize("layout", ["ragged", "rows"])
def test_our_calls_mean_to_flash_attn_what_the_reference_computes(flash, monkeypatch, layout, shape):
    monkeypatch.setattr(backends, "_flash_attn", lambda: mock_flash_attn)
    check(LAYOUTS[layout], shape, attend=fused_attention)

    groups = groups_of(LAYOUTS[layout])
    inputs = *inputs_for(groups, *shape)[:3], pack(groups).boundaries
    torch.testing.assert_close(fused_attention(*inputs, 0.3), attention(*inputs, 0.3))


def test_our_calls_fit_the_installed_flash_attn(flash, flash_attn):
    """On the meta device its operators check their arguments and give their results' shapes, with no GPU."""
    groups = groups_of(LAYOUTS["ragged"])
    q, k, v, grad = (each.detach() for each in inputs_for(groups, 6, 2, 16, "meta", torch.bfloat16))
    backend = backends.Flash(pack(groups).boundaries.groups, scale=0.3)
    out, lse = backend.forward(q, k, v)
    assert (out.shape, lse.shape) == (q.shape, (6 * len(q),))
    assert [each.shape for each in backend.backward(grad, q, k, v, out, lse)] == [q.shape, k.shape, v.shape]


@pytest.mark.parametrize("name", ["_flash_attn_varlen_forward", "_flash_attn_varlen_backward"])
def test_the_mock_has_the_signatures_of_the_installed_flash_attn(flash_attn, name):
    """Later versions may append parameters that have defaults."""
    mocked = inspect.signature(getattr(mock_flash_attn, name)).parameters.values()
    real = getattr(torch.ops.flash_attn, name).default._schema.arguments
    described = [
        (each.name, each.default_value if each.has_default_value() else inspect.Parameter.empty) for each in real
    ]
    assert described[: len(mocked)] == [(each.name, each.default) for each in mocked]
    assert all(each.has_default_value() for each in real[len(mocked) :])


def test_a_broken_flash_attn_is_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(__spec__="installed"))
    monkeypatch.setattr(backends, "warn_once", (said := []).append)
    assert backends._flash_attn.__wrapped__() is None
    assert "flash-attn does not load" in said[0]


def spans_of(lengths, window, images):
    """Samples under a window, in which each (start, stop) of `images` sees all of itself."""
    tokens, starts = torch.arange(sum(lengths)), np.cumsum([0, *lengths[:-1]]).repeat(lengths)
    first, last = torch.maximum(torch.from_numpy(starts), tokens - window + 1), tokens.clone()
    for start, stop in images:
        last[start:stop] = stop - 1
    return Spans.of(first, last)


SPANS = {
    "causal": lambda: spans_of([5, 1, 140, 70], 1000, []),
    "window and images": lambda: spans_of([150, 3, 200], 50, [(4, 90), (95, 96), (160, 353)]),
    "images alone": lambda: Spans.within(torch.tensor([0, 100, 104, 290], dtype=torch.int32), 290),
}
GPU_SPANS = SPANS | {"large": lambda: spans_of([1300, 900, 2000], 1024, [(5, 261), (1310, 1566), (2300, 3400)])}


def check_spans(spans, shape, device="cpu", dtype=torch.float32):
    spans, scale = Spans(*(each.to(device) for each in spans)), 1.3 * shape[2] ** -0.5
    (first, last), keys = spans.keys[:, :, None], torch.arange(spans.keys.shape[1], device=device)
    *qkv, grad = inputs_for(groups_of([len(keys)]), *shape, device, dtype)
    out = span_attention(*qkv, spans, scale)
    q, k, v = exact = [x.detach().double().requires_grad_() for x in qkv]
    k, v = (x.repeat_interleave(shape[0] // shape[1], dim=1) for x in (k, v))
    scores = (torch.einsum("ihd,jhd->hij", q, k) * scale).masked_fill((keys < first) | (keys > last), -torch.inf)
    expected = torch.einsum("hij,jhd->ihd", scores.softmax(-1), v)
    actual_all = out, *torch.autograd.grad(out, qkv, grad)
    expected_all = expected, *torch.autograd.grad(expected, exact, grad.double())
    for name, actual, wanted in zip(("out", "dq", "dk", "dv"), actual_all, expected_all, strict=True):
        assert relative_error(actual, wanted) < (1e-5 if dtype == torch.float32 else 1e-2), name


@pytest.mark.parametrize("case", SPANS)
def test_reference_spans_match_a_dense_mask(case):
    check_spans(SPANS[case](), (6, 2, 16))


@interpreted
@pytest.mark.parametrize("case", SPANS)
def test_the_kernels_spans_match_a_dense_mask(case, triton_on_cpu):
    check_spans(SPANS[case](), (3, 1, 16))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16, 8, 128), (4, 4, 72), (8, 4, 256), (4, 1, 512)])
def test_spans_on_the_gpu(shape):
    for spans in GPU_SPANS.values():
        check_spans(spans(), shape, "cuda", torch.bfloat16)


def test_compiled_spans_compute_nothing_on_the_host(monkeypatch):
    def note(graph, _):
        made.extend(node.meta.get("example_value") for node in graph.graph.nodes if node.op == "call_function")
        return graph.forward

    monkeypatch.setattr(module, "use_triton", lambda *_: True)
    made, x, limits = [], torch.empty(8, 2, 16, device="meta"), torch.empty(2, 8, dtype=torch.int32, device="meta")
    torch.compile(span_attention, backend=note, fullgraph=True)(x, x, x, Spans(limits, limits), 0.25)
    assert {each.device.type for each in made if torch.is_tensor(each)} == {"meta"}
