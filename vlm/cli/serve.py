from contextlib import closing, suppress
from importlib.util import find_spec
from typing import Annotated

import typer

from vlm.cli.options import MaxTiles, Model, Precision
from vlm.console import log
from vlm.errors import InputError


def serve(
    model: Model,
    host: Annotated[str, typer.Option(help="Any address but loopback needs --api-key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[str | None, typer.Option(envvar="VLM_API_KEY", help="Which clients must then send.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most in an answer, unless a request says.")] = 1024,
    max_length: Annotated[
        int | None, typer.Option(min=2, help="The most tokens in a prompt with its answer. Default: the model's.")
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="The most answers that are written at once.")] = 64,
    max_requests: Annotated[int, typer.Option(min=1, help="The most that run or wait. Others get a 429.")] = 256,
    base: Annotated[bool, typer.Option(help="Also serve the model that a LoRA run started from.")] = True,
    max_tiles: MaxTiles = None,
    precision: Precision = "auto",
) -> None:
    """Serve a model with OpenAI's chat API, and a chat page for the browser.

    Example: vlm serve runs/rad
    """
    if not all(map(find_spec, ("fastapi", "uvicorn"))):
        raise InputError("Serving needs more packages. Install them with: pip install fastapi uvicorn llguidance")
    from vlm.serve.address import bind, listen

    with bind(host, port, api_key) as listener:
        from vlm.serve.completions import Completions
        from vlm.serve.job import Settings
        from vlm.serve.models import load_models
        from vlm.serve.server import new_server

        models = load_models(model, precision, max_tiles, base)
        settings = Settings(max_new_tokens, max_length, batch_size, max_requests)
        with closing(Completions(models, settings)) as completions, suppress(KeyboardInterrupt):
            server, url = new_server(completions, api_key, host), listen(listener)
            log.info(f"Serving {' and '.join(each.name for each in models)}. Ctrl-C stops it.")
            log.info(f"Chat at {url}/ or give an OpenAI client the base URL {url}/v1")
            server.run([listener])
