"""Arguments that several commands take."""

from typing import Annotated

import typer

from vlm.cli.early import checked_model

Model = Annotated[
    str,
    typer.Argument(
        help="A run's folder, a checkpoint, a folder of transformers or peft, or a hub id.", callback=checked_model
    ),
]
RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="Our YAML or nanotron's, or a name in launch/.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
# The deepspeed launcher adds this to every command line, and sets LOCAL_RANK as well.
LocalRank = Annotated[int | None, typer.Option("--local_rank", "--local-rank", hidden=True)]

# How a model is asked.
Temperature = Annotated[
    float | None, typer.Option(min=0, help="Default: 0, which is greedy; 1 with --top-k or --top-p.")
]
TopK = Annotated[int | None, typer.Option(min=1, help="Sample among this many likeliest tokens.")]
TopP = Annotated[float, typer.Option(min=0, max=1, help="Sample among the likeliest that add up to this.")]
Seed = Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")]
SpecialTokens = Annotated[
    list[str] | None, typer.Option(help="A special token to read in prompts and keep in answers. Can be repeated.")
]
MaxTiles = Annotated[int | None, typer.Option(min=1, help="The most tiles for one image, in a model that tiles.")]
Precision = Annotated[str, typer.Option(help="fp32, bf16, or auto: bf16 on a GPU that has it.")]
