"""Image-QA evaluation: questions, predictions, metrics and reports. Importing this does not import torch."""

from vlm.evaluate.predictions import score_predictions
from vlm.evaluate.training import scorer_for_training

__all__ = ["score_predictions", "scorer_for_training"]
