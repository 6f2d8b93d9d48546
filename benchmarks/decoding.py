"""Times a decoding step of the generator, with random weights and prompts that share nothing.

python -m benchmarks.decoding [--decoder llava-1b] [--batches 1 64] [--lora 16] [--profile]
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from statistics import median
from types import SimpleNamespace

import numpy as np
import torch

from benchmarks.profiling import profiled
from vlm.batch import Example
from vlm.generate.engine import new_generator
from vlm.generate.generator import Request
from vlm.generate.sampling import Sampling
from vlm.models.model import AnyModel
from vlm.nn.parameters import materialize, shards
from vlm.parallel.world import own_device
from vlm.recipe.schema import Lora, ModelSection
from vlm.weights.source import PRECISIONS, describe_model, resolve_precision

ENDLESS = SimpleNamespace(stop_ids=(), id_fault=lambda *_: None)
QWEN = {"family": "qwen3", "kv_heads": 8, "head_dim": 128, "vocab_size": 151936, "rope_theta": 5e6}
DECODERS = {
    "llava-1b": "llama-1b",
    "qwen-2b": QWEN | {"layers": 28, "width": 2048, "mlp_width": 6144, "heads": 16, "tied": True},
    "qwen-8b": QWEN | {"layers": 36, "width": 4096, "mlp_width": 12288, "heads": 32, "tied": False},
}


def random_model(decoder: str, rank: int | None, device: torch.device) -> AnyModel:
    source = describe_model(ModelSection(language=DECODERS.get(decoder, decoder)))
    model = source.new_model(Lora(rank=rank) if rank else None).eval().requires_grad_(False)
    materialize(model, device, PRECISIONS[resolve_precision("auto", device)])
    for shard in shards(model).values():
        shard.tensor.normal_(float(shard.tensor.dim() == 1), 0.02)
    return model


@contextmanager
def running(model: AnyModel, batch: int, prompt: int, temperature: float) -> Iterator[Callable[[], float]]:
    """Yields a function that gives all answers their next token, on the host, and returns the seconds that it took."""

    def step() -> float:
        start = time.perf_counter()
        assert len(generator.step()) == batch, "the cache is too small for this batch"
        return time.perf_counter() - start

    with closing(new_generator(model, ENDLESS, batch_size=batch)) as generator:
        for ids in np.random.default_rng(0).integers(model.config.language.vocabulary, size=(batch, prompt)):
            generator.submit(Request(Example(ids, ids), 1 << 20, Sampling(temperature)))
        while len(generator.step()) < batch:  # prompts are still starting
            pass
        yield step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--decoder", default="llava-1b", help=f"that of {', '.join(DECODERS)}, or a preset")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--prompt", type=int, default=700, help="its tokens")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--lora", type=int, metavar="RANK", help="adapters on every linear layer, not merged")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--profile", action="store_true", help="also list the kernels of 100 steps")
    options, device = parser.parse_args(), own_device()
    model = random_model(options.decoder, options.lora, device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "a CPU"
    for batch in options.batches:
        with running(model, batch, options.prompt, options.temperature) as step:
            seconds = median(step() for _ in range(options.steps))
            print(f"{options.decoder} on {name}, batch {batch}: {1000 * seconds:.2f} ms a step")
            if options.profile:
                print(profiled(lambda: [step() for _ in range(100)], device).table)


if __name__ == "__main__":
    main()
