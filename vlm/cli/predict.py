"""`vlm predict`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vlm.cli.early import checked_data
from vlm.cli.evaluate import (
    Columns,
    Delimiter,
    Encoding,
    Images,
    Quotes,
    Sheet,
    columns_named,
    full_disk_in_errors,
    options_in_errors,
)
from vlm.cli.options import Model
from vlm.errors import InputError


@full_disk_in_errors()
@options_in_errors()
def predict(
    model: Model,
    inputs: Annotated[str, Argument(metavar="INPUT", help="A folder or glob of images or clips, or any file of rows.")],
    out: Annotated[Path, Option(metavar="FILE", help="The rows with their predictions: .jsonl, .csv or .xlsx.")],
    prompt: Annotated[str | None, Option(help="What to ask. It follows a row's own question.")] = None,
    system: Annotated[str | None, Option(help="A system prompt, for rows that have none.")] = None,
    schema: Annotated[Path | None, Option(metavar="FILE", help="A JSON schema that every answer obeys.")] = None,
    max_new_tokens: Annotated[
        int | None, Option(min=1, help="The longest answer. Default: the room that it needs, as in vlm eval.")
    ] = None,
    temperature: Annotated[
        float | None, Option(min=0, help="Default: 0, which is greedy; 1 with --top-k or --top-p.")
    ] = None,
    top_k: Annotated[int | None, Option(min=1, help="Sample among this many likeliest tokens.")] = None,
    top_p: Annotated[float, Option(min=0, max=1, help="Sample among the likeliest that add up to this.")] = 1.0,
    seed: Annotated[int | None, Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")] = None,
    special_token: Annotated[
        list[str] | None, Option(help="A special token to read in prompts and keep in answers. Can be repeated.")
    ] = None,
    max_tiles: Annotated[int | None, Option(min=1, help="The most tiles for one image, in a model that tiles.")] = None,
    precision: Annotated[str, Option(help="fp32, bf16, or auto: bf16 on a GPU that has it.")] = "auto",
    batch_size: Annotated[
        int | None,
        Option(min=1, help="The most answers at once on a device. Default: 64, or 256 on a GPU of 32 GiB or more."),
    ] = None,
    devices: Annotated[int | None, Option(min=1, help="Processes, each with a model. Default: one a GPU.")] = None,
    images: Images = None,
    split: Annotated[
        str | None, Option(help="Default: all rows of a file, and test of a hub data set or a folder of splits.")
    ] = None,
    subset: Annotated[str | None, Option(help="Of a hub data set.")] = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    sheet: Sheet = None,
    quotes: Quotes = None,
    column: Columns = None,
) -> None:
    """Label a folder of images or clips, or the rows of a file. Resumes if it is run again.

    Example: vlm predict runs/rad scans --prompt "Which organ is this?" --out organs.csv
    """
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError("vlm predict starts its own ranks. Run it once, without a launcher, and use --devices.")
    checked_data(inputs)
    from vlm.generate.sampling import Sampling
    from vlm.prediction import run

    run.predict(
        model,
        inputs,
        prompt,
        out=out,
        system=system,
        schema=schema,
        max_new_tokens=max_new_tokens,
        sampling=Sampling(temperature, top_k, top_p, seed),
        special_tokens=special_token or (),
        max_tiles=max_tiles,
        precision=precision,
        batch_size=batch_size,
        devices=devices,
        images=images,
        split=split,
        subset=subset,
        encoding=encoding,
        delimiter=delimiter,
        sheet=sheet,
        quotes=quotes,
        columns=columns_named(column or ()),
        collect=False,
    )
