"""The one way in to generation."""

from collections.abc import Iterator

from vlm.data.processor import Processor
from vlm.generate.generator import Event, Generator
from vlm.generate.native import NativeGenerator
from vlm.generate.stock import StockGenerator
from vlm.models.model import AnyModel
from vlm.models.stock.model import StockModel


def new_generator(model: AnyModel, processor: Processor, *, batch_size: int = 64) -> Generator:
    """For a model that is whole on one device. Its weights must stay as they are until the generator is closed."""
    model.eval()
    if isinstance(model, StockModel):
        return StockGenerator(model, processor, batch_size)
    return NativeGenerator(model, processor, batch_size)


def events(generator: Generator) -> Iterator[Event]:
    """Until no request is left. One that fails raises its error."""
    while len(generator):
        for event in generator.step():
            if event.error is not None:
                raise event.error
            yield event
