"""Training on a layout of forked ranks, stopped on request."""

import os
import signal
from functools import partial

from tests.support.ranks import run_ranks
from vlm import load_recipe, train_model, verify_layout
from vlm.train.job import prepare
from vlm.train.trainer import Trainer

KEYS = ("step", "loss", "grad_norm", "lr", "tokens", "targets")


def with_layout(recipe, layout, *more):
    """`layout` is overrides in one string, in which `dp=2` stands for `parallel.dp=2`."""
    is_whole = lambda key: "." in key or key == "output"  # noqa: E731
    words = [word if is_whole(word.partition("=")[0]) else f"parallel.{word}" for word in layout.split()]
    return load_recipe(recipe, [*words, *more])


def world_size(recipe):
    return recipe.parallel.ranks


def assert_verified(recipe, layout, steps=2):
    prepare(recipe := with_layout(recipe, layout))
    assert (verdict := run_ranks(partial(verify_layout, steps=steps), world_size(recipe), recipe)[0]).passed, verdict


def train_on(recipe, layout, until=None):
    """Trains to the end, or sends SIGTERM to the last rank in step `until`."""
    recipe = with_layout(recipe, layout)
    prepare(recipe)  # so that the ranks find modules imported and caches filled
    return run_ranks(_train, world_size(recipe), recipe, until)[0]


def _train(recipe, until):
    train = Trainer.train

    def train_and_signal(self, number, step):
        if number == until and self.world.mesh.get_rank() == self.world.size - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return train(self, number, step)

    Trainer.train = train_and_signal  # in the fork alone
    return train_model(recipe)
