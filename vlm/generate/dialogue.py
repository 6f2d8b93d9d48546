"""Talking to a model: one question, or a conversation whose answers come as they are written."""

import io
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vlm.batch import Clip, Example, ImageSource
from vlm.console import warn_once
from vlm.data.conversation import Conversation, Turn
from vlm.data.formats import read_conversation
from vlm.data.formats.tools import read_tools
from vlm.data.images import AnyImage, image_source, model_image
from vlm.data.rgb import is_deep
from vlm.data.video import footage_of
from vlm.errors import InputError, RowError
from vlm.generate.engine import events, new_generator
from vlm.generate.generator import Request
from vlm.generate.sampling import GREEDY, Sampling
from vlm.generate.text import TextStream
from vlm.weights.source import load_model

MAX_NEW_TOKENS = 256

AnyImages = AnyImage | Sequence[AnyImage]
Videos = str | Path | Sequence[str | Path | Sequence[AnyImage]]  # each a file, or a list of frames
Tools = Sequence[Mapping[str, Any]] | str  # or their JSON


def chat(
    model: str | Path,
    prompt: str,
    images: AnyImages = (),
    *,
    system: str | None = None,
    max_new_tokens: int = MAX_NEW_TOKENS,
    sampling: Sampling = GREEDY,
    special_tokens: Sequence[str] = (),
    precision: str = "auto",
    max_tiles: int | None = None,
    tools: Tools = (),
    videos: Videos = (),
) -> str:
    """A model's answer to one prompt. A model with no chat template continues the prompt instead.

    Images go where the prompt says `<image>`, and `videos` where it says `<video>`, or else in front.
    `special_tokens` are read as tokens in the prompt
    and shown in the answer. `tools` are written like a row's; a call comes back as the model's own text, and nothing
    is run. For several turns, or to load a model only once, use `Dialogue`.
    """
    user_turn(prompt, images, videos)  # a bad image is named before any weights load
    dialogue = Dialogue(
        model,
        system=system,
        max_new_tokens=max_new_tokens,
        sampling=sampling,
        special_tokens=special_tokens,
        precision=precision,
        max_tiles=max_tiles,
        tools=tools,
    )
    return dialogue.ask(prompt, images, videos=videos)


def user_turn(text: str, images: AnyImages = (), videos: Videos = ()) -> Turn:
    """Text and images, placed as they would be in a training row. An image that cannot be read is refused here."""
    if not isinstance(images, AnyImage | Sequence | None):
        raise InputError(f"Give an image as a path, bytes or a Pillow image, not as {type(images).__name__}.")
    images = [images] if isinstance(images, AnyImage) else images
    videos = [videos] if isinstance(videos, str | Path) else videos
    if not images and not videos:
        return Turn("user", (text,))
    if images and (places := text.count("<image>")) not in (0, len(images)):
        raise InputError(
            f"Images given: {len(images)}; <image> in the prompt: {places}. Write it once for each, or not at all."
        )
    content = text if text.strip() else "<image>" * len(images) + "<video>" * len(videos)
    row: dict[str, Any] = {
        "messages": [{"role": "user", "content": content}],
        "images": [_snapshot(image) for image in images],
    }
    row["videos"] = [str(each) if isinstance(each, str | Path) else [*map(_snapshot, each)] for each in videos]
    conversation = read_conversation(row, Path(), need_answer=False)
    for clip in (each for each in conversation.images if isinstance(each, Clip)):
        footage_of(clip)
    return conversation.turns[0]


class Dialogue:
    """Loads a model once, for a conversation of several turns. The arguments are those of `chat`.

    A model without a chat template has no history: it continues each text.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        system: str | None = None,
        max_new_tokens: int = MAX_NEW_TOKENS,
        sampling: Sampling = GREEDY,
        special_tokens: Sequence[str] = (),
        precision: str = "auto",
        max_tiles: int | None = None,
        tools: Tools = (),
    ) -> None:
        self._tools = _described(tools)
        self._model, self._processor = load_model(model, precision, max_tiles=max_tiles)
        self._generator = new_generator(self._model, self._processor, batch_size=1)  # which remembers earlier turns
        weakref.finalize(self, self._generator.close)
        self._request: Request | None = None
        self._system = system
        self._special_tokens = [special_tokens] if isinstance(special_tokens, str) else special_tokens
        self._max_new_tokens, self._sampling = max_new_tokens, sampling
        self._history: list[Turn] = []
        self.was_cut = False  # whether the last answer ran into `max_new_tokens`; a continued text has no end to miss

    @property
    def reads_images(self) -> bool:
        return self._processor.image_token_id is not None

    def reset(self) -> None:
        """Forgets the turns so far."""
        self._history = []

    def ask(self, prompt: str, images: AnyImages = (), *, videos: Videos = ()) -> str:
        """The whole answer."""
        return "".join(self.stream(prompt, images, videos=videos))

    def stream(self, prompt: str, images: AnyImages = (), *, videos: Videos = ()) -> Iterator[str]:
        """The answer piece by piece. If it is not read to its end, the history stays as it was."""
        question, is_chat = user_turn(prompt, images, videos), self._processor.has_chat_template
        answer = written = ""
        for piece in self._pieces(self._prompt(question)):
            written += piece
            if new := (written.strip() if is_chat else written)[len(answer) :]:
                answer += new
                yield new
        if is_chat:
            self._history += [question, Turn("assistant", (answer,))]

    def _pieces(self, prompt: Example) -> Iterator[str]:
        is_chat = self._processor.has_chat_template
        text = TextStream(self._processor, self._special_tokens)
        if self._request is not None:
            self._generator.cancel(self._request)
        request = self._request = Request(prompt, self._max_new_tokens, self._sampling)
        self._generator.submit(request)
        for event in events(self._generator):
            self.was_cut = is_chat and event.end == "length"
            yield "" if event.token is None else text.add(event.token)
            if self._request is not request:
                raise InputError("A later question ended this answer. Read each answer before asking again.")
        yield text.finish()

    def _prompt(self, question: Turn) -> Example:
        if not self._processor.has_chat_template:
            if self._tools:
                raise InputError("This model has no chat template, so it cannot be given tools.")
            if self._system:
                warn_once("This model has no chat template, so the system prompt is not used.")
            return self._processor.continuation(question, special_tokens=self._special_tokens)
        if all(isinstance(part, str) and not part.strip() for part in question.parts):
            raise InputError("The prompt is empty. Ask something.")
        system = [Turn("system", (self._system,))] if self._system else []
        turns = (*system, *self._history, question)
        return self._processor.prompt(Conversation(turns, self._tools), special_tokens=self._special_tokens, own=True)


def _described(tools: Tools) -> tuple[str, ...]:
    try:
        return read_tools(list(tools) if isinstance(tools, tuple) else tools, "tools")
    except RowError:
        raise InputError(
            f"Give the tools as a list of functions in JSON, each with a name, not {tools!r:.80}."
        ) from None


def _snapshot(image: AnyImage) -> bytes:
    """The picture as it is now, since every later turn looks at it again and its file may have changed by then."""
    source = image_source(image, Path()) if isinstance(image, str) else image
    content = source.content if isinstance(source, ImageSource) else source
    picture = model_image(content)
    if isinstance(content, Path | bytes):  # undecoded, so that the model's own bit depth applies
        return content.read_bytes() if isinstance(content, Path) else content
    (content if is_deep(content) else picture).save(file := io.BytesIO(), "TIFF")
    return file.getvalue()
