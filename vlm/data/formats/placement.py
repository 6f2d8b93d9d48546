"""Finds the images of a row, and their places among its turns."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from vlm.batch import ImageSource
from vlm.data.conversation import Turn
from vlm.data.formats.turns import Draft
from vlm.data.formats.values import Fields, as_list, from_cell, is_empty
from vlm.data.images import image_source, is_url
from vlm.errors import RowError

IMAGES = ("images", "image")
OTHER_IMAGES = ("image_path", "image_paths", "image_file", "image_url", "image_name", "img", "img_path")
MAYBE_IMAGES = ("file_name", "filename", "file", "path", "photo", "picture")  # when the value looks like one

_SUFFIX = r"\.(?:jpe?g|png|gif|bmp|webp|tiff?|avif)"
_PLACEHOLDER = re.compile(r"(?:\r?\n)?<image>(?:\r?\n)?")
_LEFT_OVER = re.compile(r"\A<image>\r?\n|\r?\n<image>\Z")
_TAGGED = re.compile(rf"<img>([^<>\n]{{1,1000}}{_SUFFIX})</img>(?:\r?\n)?", re.IGNORECASE)
_NUMBERED = re.compile(r"image_?(\d{1,2})")
IMAGE_NAME = re.compile(rf"{_SUFFIX}\s*$", re.IGNORECASE)


def image_columns(fields: Fields) -> list[str]:
    """The filled columns that may hold the row's images, the likeliest first."""
    likely = [key for key in MAYBE_IMAGES if isinstance(fields.get(key), str) and IMAGE_NAME.search(fields[key])]
    keys = (*IMAGES, *filter(_NUMBERED.fullmatch, fields), *OTHER_IMAGES, *likely)
    filled = [key for key in keys if not is_empty(fields.get(key))]
    return sorted(filled, key=lambda key: is_url(fields[key]))  # COCO gives both a URL and a file's name


def row_images(fields: Fields, folder: Path) -> list[ImageSource]:
    def sources(key: str) -> list[ImageSource]:
        return [image_source(one, folder) for one in as_list(from_cell(fields.get(key))) if not is_empty(one)]

    several, single = map(sources, IMAGES)
    if several and single and single[0] not in several:
        raise RowError("`image` and `images` name different images. Keep one of the two.")
    if several:
        return several
    numbered = sorted((int(found[1]), key) for key in fields if (found := _NUMBERED.fullmatch(key)))
    more = [image for _, key in numbered for image in sources(key)]
    if single or more:
        return more if more[: len(single)] == single else single + more
    return next(filter(None, map(sources, image_columns(fields))), [])


def with_tagged_images(draft: Draft, folder: Path) -> Draft:
    """Qwen-VL's rows name each image in the question itself, as in `<img>a.jpg</img>`."""
    if draft.role != "user" or len(draft.parts) != 1 or not isinstance(draft.parts[0], str):
        return draft
    pieces = enumerate(_TAGGED.split(draft.parts[0]))
    return replace(draft, parts=[image_source(piece, folder) if at % 2 else piece for at, piece in pieces])


def place_images(drafts: list[Draft], images: list[ImageSource]) -> Iterator[Turn]:
    """Deals the row's images out to its image parts, else to its `<image>` marks, else puts them in front."""
    if any(not isinstance(part, str) for draft in drafts if draft.role != "user" for part in draft.parts):
        raise RowError("an image stands in an answer or a system prompt. Move it to a user turn.")
    inline = [part for draft in drafts for part in draft.parts if isinstance(part, ImageSource)]
    if all(isinstance(part, str) for draft in drafts for part in draft.parts):
        drafts = [_with_places(draft) if draft.role == "user" else draft for draft in drafts]
    else:
        drafts = [_without_left_overs(draft) for draft in drafts]
    places = sum(part is None for draft in drafts for part in draft.parts)
    if not places and not inline:
        next(draft for draft in drafts if draft.role == "user").parts[:0] = images
    elif places != len(images) and (places or images != inline):
        found = f"{_count(places or len(inline), 'image placeholder')} but {_count(len(images), 'image')}"
        raise RowError(f"the row has {found}. Give each image one <image>, or leave them all out.")
    waiting = iter(images)
    for draft in drafts:
        parts: list[str | ImageSource] = []
        for part in draft.parts:
            if isinstance(part, str) and parts and isinstance(parts[-1], str):
                parts[-1] += part
            elif part != "":
                parts.append(next(waiting) if part is None else part)
        if parts or draft.role != "system":
            yield Turn(draft.role, tuple(parts), draft.supervised)


def _with_places(draft: Draft) -> Draft:
    """A turn of text alone, with a place for an image at each `<image>`."""
    first, *others = _PLACEHOLDER.split("".join(map(str, draft.parts)))
    return replace(draft, parts=[first, *(part for text in others for part in (None, text))])


def _without_left_overs(draft: Draft) -> Draft:
    """Rows that were converted to image parts often keep the line that said `<image>`."""
    if all(isinstance(part, str) for part in draft.parts):
        return draft
    return replace(draft, parts=[_LEFT_OVER.sub("", part) if isinstance(part, str) else part for part in draft.parts])


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
