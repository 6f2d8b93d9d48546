"""The data set that a recipe names."""

from vlm.batch import Dataset
from vlm.data.instructions import InstructionDataset, open_instructions
from vlm.data.processor import Processor
from vlm.data.text import TextDataset, is_text
from vlm.recipe.schema import Recipe


def open_dataset(
    recipe: Recipe,
    processor: Processor,
    vocabulary: int | None = None,
    checking: bool = False,
    text: bool | None = None,
) -> Dataset:
    """Windows of text or conversations, whichever the data holds. `vocabulary` is the model's.

    For `checking`, every image is decoded, and no bad row is fatal. `text` spares a second look at the data.
    """
    vocabulary = vocabulary or processor.vocab_size
    if is_text(recipe, has_tower=processor.image_token_id is not None) if text is None else text:
        lenient = recipe.replace(data=recipe.data.replace(on_error="skip")) if checking else recipe
        return TextDataset(lenient, processor, vocabulary)
    if checking:
        return InstructionDataset(recipe, processor, vocabulary, decode=True)
    return open_instructions(recipe, processor, vocabulary)
