"""The real SmolVLM-256M against transformers, from the conversation to the greedy answer."""

from dataclasses import replace

import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.generators import generate
from tests.support.hub import shallow_copy
from tests.support.tokenizers import conversation, stock_inputs, taught
from vlm.data.conversation import Conversation
from vlm.data.packing import group_examples, pack
from vlm.generate.dialogue import user_turn
from vlm.weights.source import load_model, open_model

pytestmark = pytest.mark.hub

NEW_TOKENS = 6


def disc(colour, size):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).circle((size[0] / 3, size[1] / 2), size[1] / 3, fill=colour)
    return image


RED, BLUE = disc("red", (700, 300)), disc("blue", (200, 260))


@pytest.fixture(scope="module")
def folder(hub):
    return hub("HuggingFaceTB/SmolVLM-256M-Instruct")


@pytest.fixture(scope="module")
def stock(folder):
    return AutoProcessor.from_pretrained(folder)


@pytest.fixture(scope="module")
def shallow(folder, tmp_path_factory):
    """How tiles find their slots does not depend on the tower's depth, and each of its layers is slow."""
    return shallow_copy(folder, tmp_path_factory.mktemp("shallow"), vision_config=1)


def assert_same_inputs(processor, example, expected):
    assert example.ids.tolist() == expected["input_ids"][0].tolist()
    pixels = torch.cat([processor.pixels(slot.source) for slot in example.images])
    torch.testing.assert_close(pixels / 127.5 - 1, expected["pixel_values"][0])


def test_a_training_row_with_all_its_tiles(folder, stock):
    processor = open_model(folder).processor
    first, second = user_turn("Colour?", [RED]), user_turn("And <image> now?", [BLUE])
    talk = conversation(first.parts, "Red.", second.parts, "Blue, 42.", system="Be brief.")
    example = processor.encode(talk, None)
    assert_same_inputs(processor, example, stock_inputs(stock, talk))
    assert [len(slot.positions) for slot in example.images] == [9 * 64, 17 * 64]
    assert taught(processor, example) == " Red.<end_of_utterance> Blue, 42.<end_of_utterance>"


@pytest.mark.parametrize(
    ("weights", "images", "max_tiles", "settings", "tiles"),
    [
        pytest.param("folder", [RED], 1, {"do_image_splitting": False}, 1, id="one image"),
        pytest.param("shallow", [RED, BLUE], 1, {"do_image_splitting": False}, 2, id="two images"),
        pytest.param("shallow", [RED], 5, {"size": {"longest_edge": 1024}}, 3, id="tiled"),
    ],
)
@torch.no_grad()
def test_logits_and_greedy_answers(weights, images, max_tiles, settings, tiles, stock, request):
    folder = request.getfixturevalue(weights)
    theirs = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    ours, processor = load_model(folder, "fp32", "cpu")[0], open_model(folder, max_tiles).processor
    question = user_turn("What colour is the disc?", images)
    inputs = stock_inputs(stock, Conversation((question,)), prompting=True, processor_kwargs=settings)
    prompt = processor.prompt(Conversation((question,)))
    assert_same_inputs(processor, prompt, inputs)
    assert inputs["pixel_values"].shape[1] == tiles

    written = theirs.generate(
        **inputs,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        return_dict_in_generate=True,
        output_hidden_states=True,
    )
    expected = theirs.lm_head(written.hidden_states[0][-1][0])  # at every position of the prompt
    batch = replace(pack(group_examples([prompt], False), processor.pixels), rows=torch.arange(len(prompt)))
    assert (ours.logits(batch) - expected).norm() < 1e-4 * expected.norm()
    answer = stock.decode(written.sequences[0, len(prompt) :], skip_special_tokens=True).strip()
    (ids,) = generate(ours, processor, [prompt], max_new_tokens=NEW_TOKENS)
    assert processor.decode(ids).strip() == answer != ""
