from __future__ import annotations

import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vlm.cli.options import MaxTiles, Model, Precision, Seed, SpecialTokens, Temperature, TopK, TopP
from vlm.console import log, printable, stderr
from vlm.errors import InputError
from vlm.files import user_path

if TYPE_CHECKING:
    from vlm.generate.dialogue import Dialogue

COMMANDS = "/image FILE adds an image to your next message, /reset starts anew, /quit ends. Ctrl-C stops an answer."


def chat(
    model: Model,
    prompt: Annotated[str | None, typer.Argument(help="Leave it out to hold a conversation.")] = None,
    image: Annotated[
        list[Path] | None,
        typer.Option(help="Repeat for several. Each goes where the prompt says <image>, or in front."),
    ] = None,
    video: Annotated[
        list[Path] | None, typer.Option(help="The same for <video>. It goes with the first message.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    tools: Annotated[Path | None, typer.Option(help="A JSON file of functions that the model may call.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in an answer.")] = 256,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = 1.0,
    seed: Seed = None,
    special_token: SpecialTokens = None,
    max_tiles: MaxTiles = None,
    precision: Precision = "auto",
) -> None:
    """Ask a model one question, or talk to it. A model with no chat template continues the text.

    Example: vlm chat runs/rad --image scan.jpg "Which organ is this?"
    """
    from vlm.generate.dialogue import Dialogue, user_turn
    from vlm.generate.sampling import Sampling

    images, videos = image or [], video or []
    user_turn(prompt or "", images, videos)  # a bad image is named before any weights load
    dialogue = Dialogue(
        model,
        system=system,
        max_new_tokens=max_new_tokens,
        sampling=Sampling(temperature, top_k, top_p, seed),
        special_tokens=special_token or (),
        precision=precision,
        max_tiles=max_tiles,
        tools=_read_tools(tools) if tools else (),
    )
    if prompt is None:
        _converse(dialogue, images, videos)
    else:
        _write(dialogue.ask(prompt, images, videos=videos) + "\n")
        _say_if_cut(dialogue)


def _read_tools(file: Path) -> str:
    try:
        return user_path(file).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"--tools: {file} cannot be read ({error}). Name a JSON file in UTF-8.") from None


def _converse(dialogue: Dialogue, images: list[Path], videos: list[Path]) -> None:
    """Each line of stdin is a message or a command. A person may go on after a mistake; a script stops at it."""
    from vlm.data.images import load_image

    is_person = sys.stdin.isatty()
    if is_person:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
        stderr.print(COMMANDS, style="dim")
    while (line := _read_line(is_person)) is not None:
        command, _, argument = line.strip().partition(" ")
        try:
            if command in ("/quit", "/exit"):
                return
            if command == "/reset":
                dialogue.reset()
                images, videos = [], []
            elif command == "/image":
                if not dialogue.reads_images:
                    raise InputError("This model reads only text. Use one with a vision tower.")
                load_image(path := user_path(argument.strip().strip("'\"")))
                images = [*images, path]
            elif re.fullmatch("/[a-z]+", command):
                raise InputError(f"There is no command {command}. {COMMANDS}")
            elif command:
                for piece in dialogue.stream(line, images, videos=videos):
                    _write(piece)
                _write("\n")
                _say_if_cut(dialogue)
                images, videos = [], []
        except (InputError, KeyboardInterrupt) as error:
            if not is_person:
                raise
            log.warning(str(error) or "\nStopped. That exchange is forgotten.")


def _read_line(is_person: bool) -> str | None:
    try:
        if is_person and not sys.stdout.isatty():
            stderr.print("> ", end="")
        return input("> " if is_person and sys.stdout.isatty() else "")
    except EOFError:
        return None


def _say_if_cut(dialogue: Dialogue) -> None:
    if dialogue.was_cut:
        log.info("The answer was cut short. Raise --max-new-tokens for the rest.")


def _write(text: str) -> None:
    """A terminal would obey the control characters that a model writes, so there they are shown as escapes."""
    if sys.stdout.isatty():
        text = printable(text)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
