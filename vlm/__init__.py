"""Finetune vision-language models and pretrain language models, with the same training on any layout."""

from importlib import import_module
from typing import Any

# Each name is imported on first use, so that `vlm --help` and scoring never wait for torch.
_HOMES = {
    "Dialogue": "vlm.dialogue",
    "InputError": "vlm.errors",
    "Recipe": "vlm.config.recipe",
    "RunError": "vlm.errors",
    "Sampling": "vlm.generate",
    "chat": "vlm.dialogue",
    "check_data": "vlm.check",
    "coord_check": "vlm.train.coordinates",
    "count_parameters": "vlm.train",
    "evaluate_model": "vlm.evaluate.run",
    "export_model": "vlm.checkpoint.export",
    "load_image": "vlm.data.images",
    "load_recipe": "vlm.config.load",
    "score_predictions": "vlm.evaluate",
    "train_model": "vlm.train",
    "verify_layout": "vlm.train.verify",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'vlm' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
