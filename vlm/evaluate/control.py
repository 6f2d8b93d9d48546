"""The same questions with the wrong images. What a model still scores then, it scores without looking."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vlm.data.conversation import Conversation
from vlm.errors import InputError


def with_wrong_images(conversations: Sequence[Conversation]) -> list[Conversation]:
    """Each image gives way to the next in one shuffled circle, so all are still shown and none in its own place."""
    images = list({image.key: image for each in conversations for image in each.images}.values())
    if len(images) < 2:
        raise InputError(f"--wrong-images needs questions on two images or more, and these have {len(images)}.")
    circle = [images[index] for index in np.random.default_rng(0).permutation(len(images))]
    wrong = {image.key: following for image, following in zip(circle, circle[1:] + circle[:1], strict=True)}
    return [
        Conversation(
            tuple(
                replace(turn, parts=tuple(part if isinstance(part, str) else wrong[part.key] for part in turn.parts))
                for turn in each.turns
            )
        )
        for each in conversations
    ]
