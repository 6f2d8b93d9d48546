"""Writes the pages that follow from the code. `make docs` runs it, and a test checks that they are current."""

import re
from pathlib import Path
from typing import Any

from typer.main import get_command

from docs import recipe_reference
from vlm.cli.commands import app
from vlm.recipe.foreign import COUNTERPARTS, WITHOUT_ONE

COMMANDS = """\
# Commands

<!-- Written by `make docs` from vlm/cli. -->

`vlm COMMAND --help` prints the same as this page, and `vlm --version` prints the version. A command exits with 2
for bad input, and with 1 when a check finds problems or a run fails on its way. The keys that follow a recipe are in
[the recipe reference](recipe.md).
"""
OTHER_KEYS = """\
# Other trainers' keys

<!-- Written by `make docs` from vlm/recipe/foreign.py. -->

These are the keys of transformers, peft, TRL, LLaMA-Factory, ms-swift and LLaVA. In a recipe, each is refused with
what this page says of it. [Come from another trainer](guides/switch.md) explains what works differently.
"""


def pages() -> dict[Path, str]:
    commands = [_command(name, command) for name, command in get_command(app).commands.items()]
    keys = [
        _keys("Keys with a counterpart", "Here", COUNTERPARTS),
        _keys("Keys to leave out", "Because", WITHOUT_ONE),
    ]
    return {
        recipe_reference.PAGE: recipe_reference.render(),
        Path(__file__).with_name("commands.md"): "\n".join([COMMANDS, *commands]),
        Path(__file__).with_name("other-keys.md"): "\n".join([OTHER_KEYS, *keys]),
    }


def _command(name: str, command: Any) -> str:
    summary, example = (" ".join(part.split()) for part in command.help.split("Example:"))
    rows = "".join(map(_parameter, command.params))
    return f"## `vlm {name}`\n\n{summary}\n\n```text\n{example}\n```\n\n| | Default | Meaning |\n|---|---|---|\n{rows}"


def _parameter(parameter: Any) -> str:
    if parameter.opts[0].startswith("-"):
        name = " ".join(filter(None, [" / ".join(parameter.opts + parameter.secondary_opts), parameter.metavar]))
    else:
        name = parameter.metavar or parameter.name.upper()
    default = parameter.default
    shown = "required" if parameter.required else "" if default is None or default is False else f"`{default}`"
    return f"| `{name}` | {shown} | {parameter.help.replace('<', '&lt;')} |\n"


def _keys(title: str, heading: str, table: dict[str, str]) -> str:
    rows = (
        f"| {', '.join(f'`{key}`' for key in theirs.split())} | {_marked(ours)} |\n" for ours, theirs in table.items()
    )
    return f"## {title}\n\n| Theirs | {heading} |\n|---|---|\n" + "".join(rows)


def _marked(text: str) -> str:
    return re.sub(r"^output$|\b(?:model|data|train|eval|parallel)(?:[.=]\w+)+", r"`\g<0>`", text)


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
