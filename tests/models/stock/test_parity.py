"""Training and answers on transformers' modules against transformers alone, which takes one sample at a time."""

import json

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from tests.models.stock.samples import SAMPLES, first_step, recipe_for
from tests.support.compare import assert_same_tensors
from tests.support.generators import generate
from tests.support.tiny import FAMILIES, LANGUAGE_MODELS
from tests.support.tiny.reference import Reference
from vlm import InputError
from vlm.batch import IGNORE_INDEX
from vlm.data.conversation import Conversation
from vlm.generate.dialogue import user_turn
from vlm.recipe.schema import Recipe
from vlm.train.job import prepare
from vlm.weights.source import build_model, resolve_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("remembered_caps")]
RECURRENT = {"qwen3_5", "qwen3_5_moe", "qwen3_5_text", "lfm2_vl", "lfm2"}
CAPS_ITS_SCORES = {"gemma2"}


def samples_for(family):
    """transformers has no way to give PaliGemma a sample without an image."""
    return [each for each in SAMPLES if each[0] or family != "paligemma"]


def gradients_of(model, loss, names):
    loss.backward()
    parameters = dict(model.named_parameters())
    assert {name for name, each in parameters.items() if each.grad is not None} <= set(names)
    return {name: torch.zeros_like(each) if (each := parameters[name]).grad is None else each.grad for name in names}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_and_every_gradient_equal_transformers(tiny, tmp_path, family):
    samples, reference, losses = samples_for(family), Reference(tiny(family)), []
    loss, gradients, arrangement = first_step(recipe_for(tiny(family), tmp_path, "train.freeze=[]", samples=samples))
    for sample in samples:
        inputs, start = reference._with_targets(*sample)
        logits = reference.model(**inputs).logits[0, start - 1 : -1]
        losses.append(cross_entropy(logits, inputs["input_ids"][0, start:], reduction="none"))
    wanted = torch.cat(losses).mean()
    assert loss == pytest.approx(wanted.item(), rel=1e-5)
    assert_same_tensors(gradients, gradients_of(reference.model, wanted, gradients))
    assert arrangement == ("padded" if family in RECURRENT else "packed")


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_answers_of_a_batch_equal_transformers(tiny, tmp_path, family):
    samples, reference = samples_for(family), Reference(tiny(family))
    source = resolve_model(recipe_for(tiny(family), tmp_path).model)
    model, processor = build_model(source, "fp32", torch.device("cpu"), family), source.processor
    prompts = [processor.prompt(Conversation((user_turn(text, images),))) for images, text, _ in samples]
    answers = generate(model, processor, prompts, max_new_tokens=6)
    assert model.takes_left_padding
    for (images, text, _), answer in zip(samples, answers, strict=True):
        assert processor.tokenizer.decode(answer, skip_special_tokens=True) == reference.answer(images, text, 6)


@pytest.mark.parametrize("family", [each for each in LANGUAGE_MODELS if each != "bert"])
def test_a_language_model_pretrains_on_documents_as_transformers_would(tiny, tmp_path, family):
    texts = ["To be or not to be.", "That is", "the question, whether it is nobler in the mind"] * 3
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    data, train = {"train": str(tmp_path / "text.jsonl"), "max_length": 40}, {"batch_size": 3, "precision": "fp32"}
    recipe = Recipe(model={"language": str(tiny(family)), "implementation": "transformers"}, data=data, train=train)
    loss, gradients, arrangement = first_step(recipe)

    model, losses = AutoModelForCausalLM.from_pretrained(tiny(family), attn_implementation="eager"), []
    for window in prepare(recipe).dataset.step(1):
        for ids, targets in zip(
            *(torch.tensor(each).tensor_split(window.restarts) for each in (window.ids, window.targets)), strict=True
        ):
            losses.append(cross_entropy(model(ids[None]).logits[0], targets, reduction="none")[targets != IGNORE_INDEX])
    wanted = torch.cat(losses).mean()
    assert loss == pytest.approx(wanted.item(), rel=1e-5)
    assert_same_tensors(gradients, gradients_of(model, wanted, gradients))
    assert arrangement == ("padded" if family in RECURRENT | CAPS_ITS_SCORES else "packed")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_model_that_sees_the_future_is_refused(tiny, tmp_path, precision):
    with pytest.raises(InputError, match="is not causal"):
        first_step(
            recipe_for(
                tiny("bert"),
                tmp_path,
                f"train.precision={precision}",
                samples=[each for each in SAMPLES if not each[0]],
            )
        )
