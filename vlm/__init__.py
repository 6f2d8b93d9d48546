"""Finetune vision-language models and pretrain language models, with the same training on any layout."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vlm.data.images import load_image as load_image
    from vlm.errors import InputError as InputError
    from vlm.errors import RunError as RunError
    from vlm.evaluate import score_predictions as score_predictions
    from vlm.evaluate.run import evaluate_model as evaluate_model
    from vlm.generate.dialogue import Dialogue as Dialogue
    from vlm.generate.dialogue import chat as chat
    from vlm.generate.sampling import Sampling as Sampling
    from vlm.prediction.run import predict as predict
    from vlm.recipe.load import load_recipe as load_recipe
    from vlm.recipe.schema import Recipe as Recipe
    from vlm.tools.check import check_data as check_data
    from vlm.tools.coord_check import coord_check as coord_check
    from vlm.tools.plan import plan_training as plan_training
    from vlm.tools.verify import verify_layout as verify_layout
    from vlm.train import count_parameters as count_parameters
    from vlm.train import train_model as train_model
    from vlm.weights.export import export_model as export_model

# Each name is imported on first use, so that `vlm --help` and scoring never wait for torch.
_HOMES = {
    "Dialogue": "vlm.generate.dialogue",
    "InputError": "vlm.errors",
    "Recipe": "vlm.recipe.schema",
    "RunError": "vlm.errors",
    "Sampling": "vlm.generate.sampling",
    "chat": "vlm.generate.dialogue",
    "check_data": "vlm.tools.check",
    "coord_check": "vlm.tools.coord_check",
    "count_parameters": "vlm.train",
    "evaluate_model": "vlm.evaluate.run",
    "export_model": "vlm.weights.export",
    "load_image": "vlm.data.images",
    "load_recipe": "vlm.recipe.load",
    "plan_training": "vlm.tools.plan",
    "predict": "vlm.prediction.run",
    "score_predictions": "vlm.evaluate",
    "train_model": "vlm.train",
    "verify_layout": "vlm.tools.verify",
}
__all__ = list(_HOMES)


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'vlm' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
