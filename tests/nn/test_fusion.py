"""Fused blocks against plain ones. The CPU has the epilogues' references, and tests/train/test_gpu.py the kernel."""

import pytest
import torch

import vlm.kernels.gemm
from tests.support.compare import assert_same_tensors
from tests.support.models import randomized, text_example
from vlm.data.packing import Group, pack
from vlm.kernels.four_bit import quantize
from vlm.models.config import ModelConfig
from vlm.models.language import parse_decoder
from vlm.models.model import Model
from vlm.models.vision import parse_tower
from vlm.models.vision.vit import TowerBlock
from vlm.nn.block import Residual
from vlm.nn.frozen import fuse_frozen
from vlm.nn.fusion import AdaptedProjection, AdaptedSwiGLU, Float8SwiGLU, FusedProjection, FusedSwiGLU, fuse
from vlm.nn.linear import Linear
from vlm.parallel.tensor import TensorParallel
from vlm.recipe.schema import Lora
from vlm.train.compilation import compile_blocks

SHAPE = {"family": "llama", "width": 32, "layers": 2, "heads": 2, "mlp_width": 48, "vocab_size": 50}
BATCHES = [pack([Group((text_example(length, 50, length, prompt=9),))], multiple=16) for length in (30, 45)]


@pytest.fixture(autouse=True)
def narrow_blocks_fuse(monkeypatch):
    monkeypatch.setattr(vlm.kernels.gemm, "SHORTEST_SUM", 16)


@pytest.fixture
def blocks_compile_whole(monkeypatch):
    """The CPU's attention would break the graph, and a block that recomputes would then not be compiled at all."""
    monkeypatch.setattr("vlm.nn.attention.attention", lambda q, k, v, *_: q * k.sigmoid() + v)
    with torch._dynamo.error_on_graph_break(True):
        yield


def build(lora=None, **changes):
    model = Model(ModelConfig(language=parse_decoder(SHAPE | changes)), lora=lora)
    model.freeze([])
    return model


def kinds(model):
    """What each block's two branches become."""
    for block in model.blocks():
        fuse(block)
    return {(type(block.around_mixer), type(block.around_mlp)) for block in model.blocks()}


def trained_gradients(model):
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


def gradients(fused, float8=False, frozen=False, recompute=False, compiled=False):
    model = randomized(build()).to(torch.bfloat16 if float8 else torch.float32)
    model.language.blocks.requires_grad_(not frozen)
    for layer in model.modules():
        if isinstance(layer, Linear):
            layer.float8 = float8
    for block in model.blocks():
        block.recompute = recompute
    if fused:
        assert kinds(model) == {(Residual, Float8SwiGLU) if float8 else (FusedProjection, FusedSwiGLU)}
    if compiled:
        compile_blocks(model, "aot_eager")
    for batch in BATCHES:
        model(batch).backward()
    with torch.no_grad():
        loss = model(BATCHES[0])
    return {"loss": loss} | trained_gradients(model)


@pytest.mark.parametrize("float8", [False, True])
@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"recompute": True, "compiled": True}], ids=str)
@pytest.mark.usefixtures("blocks_compile_whole")
def test_fusing_keeps_the_loss_and_the_gradients(float8, options):
    expected = gradients(False, float8, options.get("frozen", False))
    assert_same_tensors(gradients(True, float8, **options), expected, 0.1 if float8 else 1e-5)


def adapter_gradients(form, fused, compiled=False):
    model = randomized(build(Lora(rank=3))).to(torch.bfloat16 if form == "float8" else torch.float32)
    for layer in model.language.blocks.modules():
        if isinstance(layer, Linear):
            layer.float8 = form == "float8"
            if form == "nf4":
                packed = quantize(layer.weight.detach(), torch.device("cpu"))
                layer.quantize("nf4")
                layer.packed = torch.nn.Parameter(packed, requires_grad=False)
    if fused:
        assert kinds(model) == {(AdaptedProjection, AdaptedSwiGLU)}
    if compiled:
        model.set_recomputation(True)
        compile_blocks(model, "aot_eager")
    model(BATCHES[0]).backward()
    with torch.no_grad():
        loss = model(BATCHES[0])
    return {"loss": loss} | trained_gradients(model)


@pytest.mark.parametrize(("form", "compiled"), [("plain", False), ("float8", True), ("nf4", True)])
@pytest.mark.usefixtures("blocks_compile_whole")
def test_fused_adapters_keep_the_loss_and_the_gradients(form, compiled):
    expected = adapter_gradients(form, fused=False)
    assert_same_tensors(adapter_gradients(form, True, compiled), expected, 0.15 if form == "float8" else 1e-5)


@pytest.mark.parametrize(
    ("changes", "mixer", "mlp"),
    [
        ({"lora": Lora(rank=2)}, AdaptedProjection, AdaptedSwiGLU),
        ({"lora": Lora(rank=2), "qkv_bias": True, "out_bias": True, "mlp_bias": True}, Residual, Residual),
        ({"lora": Lora(rank=2, targets=["up_proj"])}, FusedProjection, Residual),
        ({"mlp_bias": True}, FusedProjection, Residual),
        ({"out_bias": True}, Residual, FusedSwiGLU),
        ({"activation": "relu2"}, FusedProjection, Residual),
        ({"norm": "layer"}, FusedProjection, FusedSwiGLU),
        ({"centred_gains": True}, FusedProjection, FusedSwiGLU),
        ({"residual_in_fp32": True}, Residual, Residual),
        ({"mup": True}, Residual, Residual),
        ({"mlp_width": 40}, FusedProjection, Residual),
        ({"mlp_width": 0}, FusedProjection, Residual),
        ({"pattern": "m"}, FusedProjection, FusedSwiGLU),
        (
            {"family": "dragon", "pattern": "gT", "centred_gains": False, "activation": "swiglu"},
            FusedProjection,
            FusedSwiGLU,
        ),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_a_branch_is_fused_only_where_that_computes_the_same(changes, mixer, mlp):
    plain, fused = randomized(build(**changes)), randomized(build(**changes))
    assert kinds(fused) == {(mixer, mlp)}
    for model in (plain, fused):
        model(BATCHES[0]).backward()
    assert_same_tensors(trained_gradients(fused), trained_gradients(plain), 1e-5)


@pytest.mark.parametrize("path", ["mlp", "mlp.up_proj"])
def test_a_layer_of_a_new_kind_is_left_alone(path):
    model = build()
    for block in model.blocks():
        layer = block.get_submodule(path)
        layer.__class__ = type("New", (type(layer),), {})
    assert kinds(model) == {(FusedProjection, Residual)}


def test_a_stream_that_is_split_over_ranks_is_left_alone():
    config = build(mlp_width=64).config
    assert kinds(Model(config, TensorParallel(size=2))) == {(Residual, Residual)}


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "quick_gelu"])
def test_a_frozen_towers_block_computes_the_same(activation):
    shape = {"width": 32, "layers": 1, "heads": 2, "mlp_width": 48, "image_size": 8, "patch_size": 4}
    with torch.device("meta"):
        block = TowerBlock(parse_tower({"family": "clip", "activation": activation} | shape))
    block, x = randomized(block).requires_grad_(False), torch.randn(3, 5, 32)
    expected = block(x)
    fuse_frozen(block)
    assert block.fc1.takes_epilogues
    torch.testing.assert_close(block(x), expected)


@pytest.mark.usefixtures("blocks_compile_whole")
def test_a_compiled_block_that_recomputes_keeps_only_its_input():
    model, shapes = randomized(build(mlp_width=80)), set()
    kinds(model)
    model.set_recomputation(True)
    compile_blocks(model, "aot_eager_decomp_partition")
    with torch.autograd.graph.saved_tensors_hooks(lambda each: shapes.add(each.shape) or each, lambda each: each):
        model(BATCHES[1])
    tokens = len(BATCHES[1].ids)
    assert (tokens, SHAPE["width"]) in shapes and (tokens, 80) not in shapes
