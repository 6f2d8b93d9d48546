"""`vlm plan`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from vlm.cli.early import checked_recipe
from vlm.cli.options import AsJson, Overrides, RecipeName


def plan(
    recipe: RecipeName,
    overrides: Overrides = None,
    gpu_memory: Annotated[
        float | None, typer.Option(metavar="GIB", help="Of one card. Default: this machine's, or its CPU's.")
    ] = None,
    gpus: Annotated[int | None, typer.Option(metavar="N", help="Default: as many as training would use.")] = None,
    as_json: AsJson = False,
) -> None:
    """Say whether a recipe fits in memory, and with which settings. Needs no GPU and no weights. Exits with 1 if not.

    Example: vlm plan recipe.yaml --gpu-memory 24
    """
    checked = checked_recipe(recipe, overrides)

    from vlm.tools.plan import plan_training

    result = plan_training(checked, gpu_memory=gpu_memory, gpus=gpus)
    print(json.dumps(asdict(result)) if as_json else result)
    raise typer.Exit(0 if result.fits else 1)
