"""Image-QA evaluation: questions, predictions, metrics and reports. Importing this does not import torch."""

from vlm.evaluate.predictions import score_predictions
from vlm.evaluate.training import Scorer

__all__ = ["Scorer", "score_predictions"]
