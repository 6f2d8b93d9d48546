"""Imported models compute what transformers computes."""

import pytest
import torch
import transformers

from tests.support.compare import assert_same_tensors
from tests.support.models import text_example
from tests.support.stock import (
    COMPOSITES,
    DECODERS,
    TOWERS,
    assert_close,
    batch_of,
    build,
    examples_for,
    load_stock,
    stock_logits,
    stock_loss,
    stored_tensors,
)
from vlm.models.families import Naming
from vlm.nn.parameters import declared
from vlm.recipe.schema import ModelSection
from vlm.weights.lazy import as_theirs, computed
from vlm.weights.source import open_model, resolve_model

CLASSES = {"clip": "CLIPVisionModel", "siglip": "SiglipVisionModel", "dinov2": "Dinov2Model"}


def assert_same_step(folder, examples=None):
    source, theirs = open_model(folder), load_stock(folder)
    theirs.get_input_embeddings().padding_idx = None  # we train the pad token's embedding like any other
    ours, examples = build(source), examples or examples_for(source)
    batch = batch_of(source, examples)
    logits = stock_logits(theirs, source, examples)
    with torch.no_grad():
        assert_close(ours.logits(batch), logits)

    loss, expected_loss = ours(batch), stock_loss(logits, batch)
    assert_close(loss, expected_loss)
    loss.backward()
    expected_loss.backward()
    found = {name: each.shard(each.tensor.grad).tensor for name, each in declared(ours).items()}
    lazy = {name: computed(gradient.shape, gradient.clone) for name, gradient in found.items()}
    gradients = as_theirs(lazy, Naming(source.config, theirs.config.model_type).of_modules().place)
    expected = {name: parameter.grad for name, parameter in theirs.named_parameters() if parameter.grad is not None}
    assert_same_tensors({as_module(name, expected): each.read() for name, each in gradients.items()}, expected)


def as_module(name, modules):
    """Newer versions of transformers rename DINOv2's attention as they load it."""
    for stored, loaded in [
        *((f"attention.{x}", f"{x[0]}_proj") for x in ("query", "key", "value")),
        ("output.dense", "o_proj"),
    ]:
        name = name if name in modules else name.replace(stored, loaded)
    return name


def assert_same_features(folder, projector, layer, **changes):
    source = resolve_model(
        ModelSection(
            language="llama-tiny", vision={"base": str(folder), **changes}, projector=projector, vision_layer=layer
        )
    )
    vision = source.config.vision
    auto = getattr(transformers, CLASSES[vision.family])
    shape = (1, 3, vision.image_size, vision.image_size)
    pixels = torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    normalized = (pixels / 255 - torch.tensor(vision.mean)[:, None, None]) / torch.tensor(vision.std)[:, None, None]
    with torch.no_grad():
        theirs = auto.from_pretrained(folder).eval()(normalized, output_hidden_states=True)
        expected = theirs.last_hidden_state if projector == "idefics3" else theirs.hidden_states[layer]
        assert_close(build(source).vision(pixels), expected[:, int(vision.family != "siglip") :])


@pytest.mark.parametrize("name", [*DECODERS, *COMPOSITES])
def test_logits_loss_and_every_gradient(stock, name):
    assert_same_step(stock(name))


@pytest.mark.parametrize("name", TOWERS)
@pytest.mark.parametrize("layer", [-2, -1, 1])
def test_tower_features_at_a_chosen_layer(stock, name, layer):
    assert_same_features(stock(name), "llava", layer)


def test_tower_features_after_the_final_norm(stock):
    assert_same_features(stock("siglip"), "idefics3", -1)


def test_the_tower_of_an_image_classifier(stock, tmp_path):
    transformers.Dinov2ForImageClassification.from_pretrained(stock("dinov2")).save_pretrained(tmp_path)
    assert {name.partition(".")[0] for name in stored_tensors(tmp_path)} == {"dinov2", "classifier"}
    assert_same_features(tmp_path, "llava", -1)


@pytest.mark.hub
@pytest.mark.parametrize("changes", [{}, {"image_size": 224}], ids=str)
def test_real_dinov2(hub, changes):
    assert_same_features(hub("facebook/dinov2-small"), "llava", -1, **changes)


@pytest.mark.hub
def test_real_siglip(hub):
    assert_same_features(hub("google/siglip-base-patch16-224"), "idefics3", -1)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_decoders(hub, name):
    assert_same_step(hub(name), [text_example(12, 5000, prompt=4)])
