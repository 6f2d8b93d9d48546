"""What `eval`, `score` and `predict` share, since each reads rows without a recipe."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Option

from vlm.console import log
from vlm.errors import DISK_IS_FULL, InputError, RunError

Images = Annotated[Path | None, Option(metavar="DIR", help="Where image paths start. Default: the file's folder.")]
Encoding = Annotated[str | None, Option(help="Of text files. Default: detected.")]
Delimiter = Annotated[str | None, Option(help="Of tables. Default: detected.")]
Sheet = Annotated[str | None, Option(help="Of a workbook with several.")]
Quotes = Annotated[bool | None, Option(help="Whether a table's quotes enclose cells. Default: detected.")]
Columns = Annotated[
    list[str] | None,
    Option(metavar="ROLE=NAME", help="What a column means, as in image=photo or ignore=notes. Can be repeated."),
]
HubSubset = Annotated[str | None, Option(help="Of a hub data set.")]
Devices = Annotated[int | None, Option(min=1, help="Processes, each with a model. Default: one a GPU.")]

_LISTS = ("image", "options", "context", "ignore", "verbatim")


def columns_named(options: Sequence[str]) -> dict[str, str | list[str]]:
    """A role that takes several columns may be repeated, or have commas between them."""
    columns: dict[str, str | list[str]] = {}
    for role, equals, name in (option.partition("=") for option in options):
        if not (equals and name):
            raise InputError(f"--column {role}{equals} names no column. Write ROLE=NAME, such as image=photo.")
        columns[role] = [*columns.get(role, ()), *name.strip("[]").split(",")] if role in _LISTS else name
    return columns


@contextmanager
def options_in_messages() -> Iterator[None]:
    """The readers name a recipe's key as the remedy, where these commands have an option."""

    def reworded(record: logging.LogRecord) -> bool:
        record.msg, record.args = _with_options(record.getMessage()), None
        return True

    log.addFilter(reworded)
    try:
        yield
    except InputError as error:
        raise InputError(_with_options(str(error))) from None
    finally:
        log.removeFilter(reworded)


def _with_options(message: str) -> str:
    message = re.sub(r"(?<= )data\.(encoding|delimiter|sheet|images)\b", r"--\1", message)
    message = re.sub(r"=\[([^]]*)]", lambda names: "=" + names[1].replace(", ", ","), message)
    message = re.sub(r"\bdata\.columns(\.(?=\w))?", lambda key: "--column" + " " * bool(key[1]), message)
    return message.replace("data.quotes=false", "--no-quotes").replace("data.quotes=true", "--quotes")


@contextmanager
def full_disk_in_errors() -> Iterator[None]:
    """For the writes that are no result of ours, such as the cache's and a redirected stdout."""
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_IS_FULL:
            raise
        target = error.filename or "the output or the cache (VLM_CACHE)"
        raise RunError(f"Cannot write {target}: {error.strerror}. Make room, and run the same command.") from None


def refuse_launcher(command: str) -> None:
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError(f"vlm {command} starts its own ranks. Run it once, without a launcher, and use --devices.")
