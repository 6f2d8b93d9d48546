"""The training loop, and the optimizer, schedule and engines that it drives."""

from collections.abc import Sequence

from vlm.checkpoint.blueprint import sketch_model
from vlm.config.load import RecipeLike, load_recipe
from vlm.model import Model
from vlm.train.ranks import run_on_ranks
from vlm.train.session import TrainResult, run


def train_model(recipe: RecipeLike, overrides: Sequence[str] = ()) -> TrainResult:
    """Trains, or carries on the run in the recipe's `output`. Starts its own ranks unless a launcher has."""
    return run_on_ranks(run, load_recipe(recipe, overrides))


def count_parameters(recipe: RecipeLike, overrides: Sequence[str] = ()) -> int:
    """The exact size of a recipe's model, with a tied weight once. No weights are allocated or downloaded."""
    recipe = load_recipe(recipe, overrides)
    config, _ = sketch_model(recipe.model)
    return sum(Model(config, lora=recipe.train.lora).count_parameters().values())
