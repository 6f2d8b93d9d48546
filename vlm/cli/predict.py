"""`vlm predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vlm.cli.early import checked_data
from vlm.cli.options import MaxTiles, Model, Precision, Seed, SpecialTokens, Temperature, TopK, TopP
from vlm.cli.rows import (
    Columns,
    Delimiter,
    Devices,
    Encoding,
    HubSubset,
    Images,
    Quotes,
    Sheet,
    columns_named,
    full_disk_in_errors,
    options_in_messages,
    refuse_launcher,
)


@full_disk_in_errors()
@options_in_messages()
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
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = 1.0,
    seed: Seed = None,
    special_token: SpecialTokens = None,
    max_tiles: MaxTiles = None,
    precision: Precision = "auto",
    batch_size: Annotated[
        int | None,
        Option(min=1, help="The most answers at once on a device. Default: 64, or 256 on a GPU of 32 GiB or more."),
    ] = None,
    devices: Devices = None,
    images: Images = None,
    split: Annotated[
        str | None, Option(help="Default: all rows of a file, and test of a hub data set or a folder of splits.")
    ] = None,
    subset: HubSubset = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    sheet: Sheet = None,
    quotes: Quotes = None,
    column: Columns = None,
) -> None:
    """Label a folder of images or clips, or the rows of a file. Resumes if it is run again.

    Example: vlm predict runs/rad scans --prompt "Which organ is this?" --out organs.csv
    """
    refuse_launcher("predict")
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
