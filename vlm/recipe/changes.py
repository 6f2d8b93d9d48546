"""How two recipes differ, as far as it matters to a run that is carried on."""

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from vlm.recipe.paths import is_path_key
from vlm.recipe.schema import Recipe

# Keys, and whole sections, that change how a run is computed or watched, but not what it computes.
HARMLESS = (
    *("output", "parallel", "eval", "data.workers", "train.allow_changes", "train.trackers"),
    *("train.pack", "train.share_prefix", "train.token_budget", "train.recompute", "train.compile"),
    *("train.feature_cache_gib", "train.shown_samples", "train.patience"),
    *("train.valid_every", "train.valid_samples", "train.checkpoint_every", "train.keep_checkpoints"),
)
# With these changed, the checkpoints would hold the tensors of another model, or `best/` a loss of another kind.
FIXED = ("model", "train.lora", "train.freeze", "train.objective")
REWARDS = "train.grpo.rewards"
OF_THE_RATE = (
    *("train.lr", "train.projector_lr", "train.vision_lr", "train.min_lr", "train.steps", "train.epochs"),
    *("train.warmup_fraction", "train.warmup_steps", "train.warmup_style"),
    *("train.decay", "train.decay_start", "train.decay_steps"),
)


def compare_recipes(old: Recipe, new: Recipe) -> tuple[dict[str, str], list[str]]:
    """A description of each key that would alter the training, and the keys whose files have only moved."""
    before, after = flattened(old), flattened(new)
    renamed = {was: now for was in before for now in after if _is_moved_reward(was, now)}
    before = {renamed.get(key, key): value for key, value in before.items()}
    keys = [key for key in before | after if before.get(key) != after.get(key) and not any_under([key], HARMLESS)]
    moved = [key for key in keys if is_path_key(key) and _has_moved(before.get(key), after.get(key))]
    changes = {key: f"{key} was {before.get(key)} and is now {after.get(key)}" for key in keys if key not in moved}
    return changes, moved + [REWARDS] * bool(renamed)


def flattened(recipe: Recipe) -> dict[str, Any]:
    """Every value by its dotted key."""
    return dict(_flatten(recipe.model_dump(mode="json")))


def any_under(keys: Iterable[str], sections: tuple[str, ...]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for key in keys for section in sections)


def _has_moved(old: Any, new: Any) -> bool:
    """While the old one is still there, naming another is a choice, such as of other images with the same names."""
    if not (isinstance(old, str) and isinstance(new, str) and Path(old).is_absolute()):
        return False
    return Path(old).name == Path(new).name and not (os.path.lexists(old) or glob.glob(old))  # noqa: PTH207


def _is_moved_reward(old: str, new: str) -> bool:
    """A function's file is a part of its key."""
    if old == new or not (old.startswith(REWARDS) and new.startswith(REWARDS)):
        return False
    (was, _, function), (now, _, other) = (key.removeprefix(f"{REWARDS}.").rpartition(":") for key in (old, new))
    return function == other and _has_moved(was, now)


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        yield key, value
        return
    for name, each in value.items():
        yield from _flatten(each, f"{key}.{name}".lstrip("."))
