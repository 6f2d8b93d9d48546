"""The reward of both sides under grpo."""

import random


def lottery(prediction: str, row: dict) -> float:
    """It differs within every group, so no backward pass is skipped."""
    return random.random()
