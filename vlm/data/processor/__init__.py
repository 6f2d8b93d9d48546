"""From a conversation to token ids and targets, and from an image to pixels, as stock transformers would do it."""

from vlm.data.processor.processor import Processor, compose_processor
from vlm.data.processor.tokenizer import BYTES, load_tokenizer

__all__ = ["BYTES", "Processor", "compose_processor", "load_tokenizer"]
