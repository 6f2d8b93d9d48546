"""The command line: parsing and printing. Commands import their work when they run, so that help is quick."""

import os
import sys
from typing import NoReturn

import typer

from vlm.cli.chat import chat
from vlm.cli.check import check
from vlm.cli.coord_check import coord_check
from vlm.cli.demo import demo
from vlm.cli.eval import evaluate
from vlm.cli.export import export
from vlm.cli.options import LocalRank
from vlm.cli.score import score
from vlm.cli.train import train
from vlm.cli.verify import verify
from vlm.console import printable, show_messages, stderr
from vlm.errors import InputError, RunError
from vlm.parallel.cluster import show_once

app = typer.Typer(
    help="Finetune vision-language models and pretrain language models. Start with: vlm demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo)
app.command()(check)
app.command()(train)
app.command()(verify)
app.command("eval")(evaluate)
app.command()(score)
app.command()(chat)
app.command()(export)
app.command()(coord_check)


@app.callback()
def _before_the_command(local_rank: LocalRank = None) -> None:
    pass


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    show_messages()
    try:
        app(prog_name="vlm")
    except InputError as error:
        _fail(error, 2)
    except RunError as error:
        _fail(error, 1)


def _fail(error: Exception, code: int) -> NoReturn:
    show_once(lambda: stderr.print(f"Error: {printable(str(error))}", style="red"))
    sys.exit(code)
