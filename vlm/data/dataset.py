"""The data set that a recipe names."""

from vlm.batch import Dataset
from vlm.config.recipe import Recipe
from vlm.data.instructions import open_instructions
from vlm.data.processor import Processor
from vlm.data.text import TextDataset, is_text


def open_dataset(recipe: Recipe, processor: Processor, vocabulary: int | None = None) -> Dataset:
    """Windows of text or conversations, whichever the data holds. `vocabulary` is the model's."""
    opener = TextDataset if is_text(recipe, has_tower=processor.image_token_id is not None) else open_instructions
    return opener(recipe, processor, vocabulary or processor.vocab_size)
