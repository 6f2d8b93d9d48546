"""What is asked about each row, as the one reader gives it."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from vlm.batch import Clip, ImageSource
from vlm.console import progress, warn_once
from vlm.data.boxes.geometry import in_fractions
from vlm.data.conversation import Conversation, Turn
from vlm.data.formats.clips import VIDEOS
from vlm.data.formats.columns import IMAGES, QUESTIONS
from vlm.data.formats.conventions import Conventions, Inferences, with_roles
from vlm.data.formats.entry import read_entry
from vlm.data.formats.turns import turn_list_key
from vlm.data.formats.values import Fields, is_empty
from vlm.data.images import require_file
from vlm.data.rows.listing import is_hub_id, root_of
from vlm.errors import ColumnError, InputError, Problem, RowError
from vlm.evaluate.questions import with_suffix
from vlm.evaluate.rows import Reading, Row, check_columns, read_rows
from vlm.prediction.media import as_row, find_media
from vlm.recipe.given import store_rows


class Question(NamedTuple):
    conversation: Conversation  # ends with the user's turn or a tool's; empty if the row cannot be read
    error: str | None = None  # why it cannot be asked


@dataclass(frozen=True)
class Inputs:
    """Small enough to hand to each rank, which reads the rows for itself."""

    source: str
    reading: Reading
    is_whole: bool  # a `split` column is only a column
    prompt: str | None
    system: str | None

    @classmethod
    def of(cls, source: str, reading: Reading, is_whole: bool, prompt: str | None, system: str | None) -> Self:
        """Images and clips are listed once, so that all passes and ranks see the same."""
        if not is_hub_id(source) and (media := find_media(source, prompt is not None)):
            reading, source = replace(reading, images=root_of(source)), store_rows(map(as_row, media), "inputs")
        check_columns([source], reading)
        inputs = cls(source, reading, is_whole, prompt, system)
        inputs.question(next(inputs.rows()))  # an unsettled column is named before any weights are fetched
        return inputs

    def count(self) -> int:
        return sum(len(part.rows) for part in self.reading.parts(self.source, self.is_whole))

    def rows(self) -> Iterator[Row]:
        return read_rows(self.source, self.reading, self.is_whole)

    def tracked_rows(self, title: str) -> Generator[Row, None, None]:
        with progress(title, self.count()) as advance:
            for row in self.rows():
                yield row
                advance()

    def question(self, row: Row) -> Question:
        conversation = Conversation(())
        try:
            if row.error is not None:
                raise RowError(row.error)
            conversation = self._conversation(row.fields, row.reader.conventions)
            for image in conversation.images:
                _require_files(image)
        except ColumnError as error:
            raise InputError(str(Problem(row.reader.file.name, row.number, str(error)))) from None
        except RowError as error:
            return Question(conversation, str(error))
        return Question(conversation)

    def _conversation(self, fields: Fields, conventions: Conventions) -> Conversation:
        """Up to its last question. The row's own answer to that is not shown."""
        roles = with_roles(fields, conventions, Inferences())
        asks = bool(turn_list_key(roles)) or not all(is_empty(roles.get(key)) for key in QUESTIONS)
        if not asks and (self.prompt is not None or fields.keys() <= {*IMAGES, *VIDEOS}):
            # Without a prompt, the image stands alone, as it does before a caption in training.
            posed = {"question": self.prompt} if self.prompt else {"caption": ""}
            fields = {key: value for key, value in roles.items() if key not in QUESTIONS} | posed
        whole = in_fractions(read_entry(fields, conventions, Inferences()).conversation)
        turns = list(whole.unanswered().turns)
        if asks and self.prompt:
            warn_once("Where a row has a question of its own, the prompt follows it on a new line.")
            last = max(at for at, turn in enumerate(turns) if turn.role == "user")
            turns[last] = with_suffix(turns[last], self.prompt)
        if self.system and turns[0].role != "system":
            turns.insert(0, Turn("system", (self.system,)))
        return replace(whole, turns=tuple(turns))


def _require_files(source: ImageSource) -> None:
    if not isinstance(source.content, bytes):
        require_file(source.content, "video" if isinstance(source, Clip) else "image")
    for frame in source.frames if isinstance(source, Clip) else ():
        _require_files(frame)
