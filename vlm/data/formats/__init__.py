"""Reads a row in any of the usual instruction formats. The format follows from each row's own keys."""

import re
from pathlib import Path

from vlm.data.conversation import Conversation
from vlm.data.formats.placement import IMAGES, OTHER_IMAGES, image_columns, place_images, row_images, with_tagged_images
from vlm.data.formats.purposes import refuse_other_purposes
from vlm.data.formats.turns import ANSWERS, QUESTIONS, TURN_LISTS, Draft, read_drafts, read_parts, refuse_unsupported
from vlm.data.formats.unread import unread_columns
from vlm.data.formats.values import Fields, is_empty
from vlm.data.rows.names import plain_names
from vlm.errors import RowError

__all__ = ["IMAGES", "OTHER_IMAGES", "QUESTIONS", "TURN_LISTS", "image_columns", "read_conversation", "unread_columns"]

MAX_CHARACTERS = 4_000_000  # about a million tokens
_NOT_BESIDE_A_CAPTION = {
    *(*TURN_LISTS, *QUESTIONS, *ANSWERS, "caption", "question_id", "choices", "options"),
    *("label", "labels", "target", "reference", "references", "ground_truth", "gt_answer"),
}


def read_conversation(row: Fields, image_folder: Path, need_answer: bool = True) -> Conversation:
    """Raises RowError for a row that cannot be used. No image is opened."""
    fields = plain_names(row)
    refuse_unsupported(fields)
    images = row_images(fields, image_folder)
    if images and _text_is_a_caption(fields):
        fields["caption"] = fields["text"]
    drafts = [
        draft if images else with_tagged_images(draft, image_folder) for draft in read_drafts(fields, image_folder)
    ]
    if not any(draft.role == "user" for draft in drafts):
        raise RowError("the conversation has no user turn. Add the question.")
    system = fields.get("system") or fields.get("system_prompt")
    if not is_empty(system) and drafts[0].role != "system":
        drafts.insert(0, Draft("system", read_parts(system, image_folder)))
    conversation = Conversation(tuple(place_images(drafts, images)))
    if need_answer:
        refuse_other_purposes(fields, conversation)
    _check(conversation, need_answer)
    return conversation


def _text_is_a_caption(fields: Fields) -> bool:
    """An image folder calls its captions `text`, but that is also what many benchmarks call their questions."""
    is_alone = "text" in fields and _NOT_BESIDE_A_CAPTION.isdisjoint(fields)
    return is_alone and not str(fields["text"]).rstrip().endswith(("?", "？"))


def _check(conversation: Conversation, need_answer: bool) -> None:
    text = "".join(turn.text for turn in conversation.turns)
    if len(text) > MAX_CHARACTERS:
        raise RowError(f"the row has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Split it.")
    if half := re.search(r"[\ud800-\udfff]", text):
        raise RowError(f"the text holds {half[0]!a}, half of a character that was cut in two. Remove it.")
    if not any(turn.parts for turn in conversation.turns if turn.role == "user"):
        raise RowError("the question is empty. Fill it in, or remove the row.")
    answers = [turn.text for turn in conversation.turns if turn.role == "assistant" and turn.supervised]
    if need_answer and not answers:
        raise RowError("the row has no answer to learn from. Add one, or remove the row.")
    if need_answer and not all(answer.strip() for answer in answers):
        raise RowError("an answer is empty. Fill it in, or remove the turn.")
