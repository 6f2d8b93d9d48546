"""Resizing on the device, against transformers' processor for SmolVLM."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from transformers.models.idefics3.image_processing_idefics3 import Idefics3ImageProcessor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from vlm.batch import Unsized
from vlm.kernels.resize import tiles_of
from vlm.models import smolvlm


def page(width, height):
    """Black print on white beside colours: its edges overshoot, and each pass clips them."""
    pixels = np.random.default_rng(width).integers(256, size=(height, width, 3), dtype=np.uint8)
    pixels[:, : width // 2] = 255 * (pixels[:, : width // 2, :1] > 60)
    return Image.fromarray(pixels)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("splits", [False, True])
@pytest.mark.parametrize("kind", [Idefics3ImageProcessor, Idefics3ImageProcessorPil])
def test_tiles_are_the_processors_but_for_rounding(kind, splits, device, monkeypatch):
    resizer = kind(size={"longest_edge": 128}, max_image_size={"longest_edge": 32}, do_image_splitting=splits)
    marks = dict.fromkeys(("image_token", "fake_image_token", "global_image_tag", "tokenizer"), "<a>")
    monkeypatch.setattr("vlm.data.processor.media.start_ids", lambda _: [])
    media = smolvlm.TiledMedia(SimpleNamespace(image_processor=resizer, **marks), 4)
    images = [page(*size) for size in [(40, 30), (60, 90), (40, 30), (300, 200), (128, 128), (90, 7), (23, 101)]]
    given = [each if isinstance(each, Unsized) else Unsized(each) for each in map(media.for_gpu, images)]
    assert [bool(each.sizes) for each in given[:6]] == [True, True, True, False, True, True]

    options = {"do_rescale": False, "do_normalize": False, "do_pad": False, "return_tensors": "pt"}
    expected = [resizer([image], **options)["pixel_values"][0] for image in images]
    assert [each.tiles for each in given] == list(map(len, expected))
    errors = (
        tiles_of([each._replace(pixels=each.pixels.to(device)) for each in given]).cpu().int() - torch.cat(expected)
    ).abs()
    assert errors.max() <= 2 and errors.float().mean() < 0.1
