"""Which objective a run has, the rate that suits it, and what it cannot be combined with."""

from vlm.console import log
from vlm.data.text import is_text
from vlm.data.text.detection import has_pairs
from vlm.errors import InputError
from vlm.objectives.rewards import reward_metrics
from vlm.recipe.functions import ONE_PROCESS, PREFIX
from vlm.recipe.schema import Recipe

# With whole weights, and with adapters. A rate for ordinary finetuning would wreck the model within a few steps.
RATES = {"dpo": (1e-6, 1e-5), "simpo": (1e-6, 1e-5), "orpo": (8e-6, 5e-5), "grpo": (1e-6, 1e-5)}


def with_objective(recipe: Recipe, has_tower: bool) -> Recipe:
    """Pairs choose `dpo`. A rate that the user did not choose, or that came with another objective, gives way."""
    train = recipe.train
    if train.objective == "auto" and has_pairs(recipe.data):
        log.info("The rows are preference pairs, so the objective is dpo.")
        train = train.replace(objective="dpo")
    if train.objective not in RATES:
        return recipe
    if is_text(recipe, has_tower):
        raise InputError(f"train.objective={train.objective} needs rows with questions, and data.train is plain text.")
    inherited = recipe._inherited.values.get("train") or {}
    is_foreign = inherited.get("objective") != train.objective
    if "lr" not in recipe.train.model_fields_set or (is_foreign and inherited.get("lr") == train.lr):
        rates = {key: None for key in ("projector_lr", "vision_lr") if inherited.get(key) == getattr(train, key)}
        train = train.replace(lr=RATES[train.objective][train.lora is not None], **rates)
        log.info(f"The rate is {train.lr:g}, the default of {train.objective}.")
    return recipe.replace(train=train)


def check_objective(recipe: Recipe) -> None:
    train, layout = recipe.train, recipe.parallel
    if train.learns_from == "answers":
        return
    for key, is_set in (
        ("train.label_smoothing", train.label_smoothing),
        ("data.template", recipe.data.template == "plain"),
    ):
        if is_set:
            raise InputError(f"{key} is for ordinary finetuning, and the objective is {train.objective}. Remove it.")
    if train.objective != "grpo":
        return
    for key in (key for key in ("tp", "pp", "ep") if getattr(layout, key) > 1):
        raise InputError(
            f"grpo answers with a whole model on each rank, so it takes no parallel.{key}. Use dp and zero."
        )
    if train.grpo.beta and layout.engine != "torch":
        raise InputError(
            "train.grpo.beta needs parallel.engine=torch: it puts the first weights back for a moment, "
            "and keeps no second model. Set that, or leave it at 0."
        )
    if layout.ranks > 1 and (names := [name for name in train.grpo.rewards if name.startswith(PREFIX)]):
        raise InputError(ONE_PROCESS.format(names[0]))
    reward_metrics(train.grpo.rewards)
