"""Plain text for pretraining: documents → a token cache → windows → steps."""

from itertools import islice

from vlm.config.paths import RANDOM_TOKENS
from vlm.config.recipe import Recipe, as_sources
from vlm.data.formats import IMAGES, OTHER_IMAGES, QUESTIONS, TURN_LISTS, image_columns
from vlm.data.rows import is_hub_id, open_file, open_rows, plain_name
from vlm.data.rows.splits import in_split
from vlm.data.text.dataset import TextDataset
from vlm.data.text.documents import is_plain, local_files

__all__ = ["TextDataset", "is_text"]

CONVERSATION_KEYS = {*TURN_LISTS, *QUESTIONS, *IMAGES, *OTHER_IMAGES, "caption"}
ROWS_LOOKED_AT = 64


def is_text(recipe: Recipe, has_tower: bool) -> bool:
    """Whether the recipe pretrains on text. Unless a key says so, the first source's first rows decide."""
    data = recipe.data
    sources = as_sources(data.train)
    if data.text_column or data.stages or any(each.text_column or each.path == RANDOM_TOKENS for each in sources):
        return True
    if is_hub_id(sources[0].path):
        file = open_rows(sources[0], data)[0]
    elif path := next((path for path in in_split(sources[0], local_files(sources[0])) if not is_plain(path)), None):
        file = open_file(path, data)
    else:
        return True
    rows = (row for row in islice(file.scan(), ROWS_LOOKED_AT) if isinstance(row, dict))
    fields = {plain_name(str(key)): value for row in rows for key, value in row.items()}
    if not CONVERSATION_KEYS.isdisjoint(fields):
        return False
    # Rows that are neither get the error of the kind that the model suggests.
    return not has_tower or ("text" in fields and not image_columns(fields))
