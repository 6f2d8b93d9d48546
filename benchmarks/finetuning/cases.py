"""What is timed. A workload is a model and its samples, a method says what trains, and a case adds the peer."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

LORA_RANK = 16
GROUP = 8  # answers to each of grpo's prompts

LogNormal = tuple[int, float, int, int]  # median, σ, least, most


class Stack(NamedTuple):
    layers: int
    width: int
    mlp_width: int
    heads: int


@dataclass(frozen=True)
class Workload:
    """Its `repr` has what decides the model, and so names that folder."""

    family: str  # in `models.FAMILIES`
    decoder: Stack
    kv_heads: int
    vocabulary: int
    tower: Stack
    tied: bool = True
    experts: tuple[int, int] | None = None  # those that a token meets, and all
    image_tokens: LogNormal | None = None  # for a tower that takes images at their own size
    tower_side: int | None = None  # for one that does not
    endless: bool = False  # whether the model never ends an answer, so that its length can be set from outside
    samples: int = field(default=64, repr=False)  # in a step
    text: LogNormal = field(default=(150, 1.0, 16, 1400), repr=False)
    length: int | None = field(default=None, repr=False)  # of every sample, if the text is to fill them up
    pairs: bool = field(default=False, repr=False)
    new_tokens: tuple[int, int] | None = field(default=None, repr=False)  # the least and most, if the model answers

    def tiny(self) -> Self:
        """For trying the benchmark on a CPU."""
        return replace(
            self,
            decoder=Stack(4 if self.family == "qwen3_5" else 2, 32, 48, 2),
            kv_heads=1,
            vocabulary=2048,
            tower=Stack(4, 16, 24, 2),
            experts=self.experts and (2, 4),
            image_tokens=self.image_tokens and (8, 0.6, 4, 16),
            tower_side=self.tower_side and (64 if self.family == "idefics3" else 56),
            samples=min(self.samples, 4),
            text=(24, 1.0, 4, 64),
            length=self.length and 64,
            new_tokens=self.new_tokens and (min(self.new_tokens[0] // 4, 6), 6),
        )


class Method(NamedTuple):
    overrides: tuple[str, ...] = ()  # of our recipe
    changes: dict[str, Any] = {}  # to the workload
    cap_gib: int | None = None  # on each side's memory


class Pace(NamedTuple):
    """Counts of steps."""

    warm_up: int
    timed: int
    peer_timed: int  # at each size of micro-batch, after one that meets every shape


BRISK, SLOW, ONCE = Pace(4, 8, 2), Pace(2, 3, 1), Pace(1, 1, 1)
RECORDED = Pace(16, 12, 2)  # most lengths have had their CUDA graphs by then. A peer is timed on shapes that it knows


class Case(NamedTuple):
    workload: str
    method: str
    peer: str | None = None  # names a module, `with_PEER`
    micro_batches: tuple[int, ...] = ()  # that the peer tries
    pace: Pace = BRISK
    precision: str = "bf16"

    @property
    def name(self) -> str:
        return f"{self.workload}:{self.method}:{self.precision}"

    @property
    def work(self) -> Workload:
        return replace(WORKLOADS[self.workload], **METHODS[self.method].changes)


ANY_SIZE = (400, 0.6, 64, 1280)
LARGE, SO400M = Stack(24, 1024, 4096, 16), Stack(27, 1152, 4304, 16)  # towers
WORKLOADS = {
    "smolvlm": Workload("idefics3", Stack(30, 576, 1536, 9), 3, 49280, Stack(12, 768, 3072, 12), False, tower_side=512),
    "qwen-2b": Workload("qwen3_vl", Stack(28, 2048, 6144, 16), 8, 151936, LARGE, image_tokens=ANY_SIZE),
    "qwen3.5-2b": Workload("qwen3_5", Stack(24, 2048, 6144, 8), 2, 248320, LARGE, image_tokens=ANY_SIZE),
    "gemma-4b": Workload("gemma3", Stack(34, 2560, 10240, 8), 4, 262208, SO400M, tower_side=896),
    "llava-7b": Workload("llava", Stack(32, 4096, 11008, 32), 32, 32064, LARGE, False, tower_side=336),
    "qwen-8b": Workload("qwen3_vl", Stack(36, 4096, 12288, 32), 8, 151936, SO400M, False, image_tokens=ANY_SIZE),
    "qwen-moe": Workload("qwen3_vl_moe", Stack(12, 2048, 768, 32), 4, 151936, SO400M, False, (8, 128), ANY_SIZE),
}

LORA = (f"train.lora.rank={LORA_RANK}", "train.freeze=[vision,projector]")
QLORA = (*LORA, "model.quantize=nf4")
METHODS = {
    "full": Method(("train.optimizer_state=bf16",)),  # as the peer's
    "lora": Method(LORA),
    "stock-lora": Method((*LORA, "model.implementation=transformers")),
    "qlora": Method(QLORA, cap_gib=16),
    "qlora-2k": Method(QLORA, {"length": 2048, "samples": 8}, cap_gib=12),
    "lora-64k": Method(LORA, {"length": 65536, "samples": 1}),
    # The features of so few images would all stay cached from the pass that scores the reference.
    "dpo": Method((*LORA, "train.objective=dpo", "train.feature_cache_gib=0"), {"pairs": True}),
    "grpo": Method((*LORA, "train.objective=grpo"), {"samples": 8, "new_tokens": (128, 128), "endless": True}),
    "predict": Method(changes={"samples": 1000, "new_tokens": (8, 256), "endless": True}),
}

# Those whose peers need least memory come first, since under --together the later ones' weights wait on the card.
CASES = [
    Case("qwen-8b", "qlora-2k", pace=SLOW),
    Case("qwen-8b", "lora-64k", pace=ONCE),
    Case("qwen-8b", "qlora", "unsloth", (8, 16), SLOW),
    Case("smolvlm", "lora", "liger", (32, 64), Pace(4, 16, 4)),
    Case("qwen-2b", "lora", "unsloth", (16, 24, 32), RECORDED),
    Case("qwen-2b", "lora", "unsloth", (16, 24, 32), RECORDED, "fp8"),
    Case("qwen-2b", "stock-lora", "liger", (16, 24, 32)),
    Case("qwen-2b", "full", "liger", (16, 24, 32)),
    Case("qwen3.5-2b", "full", "liger", (12, 16, 24)),
    Case("qwen-2b", "dpo", "trl", (8, 16), SLOW),
    Case("qwen-2b", "grpo", "trl", (16, 32), Pace(2, 5, 1)),
    Case("qwen-2b", "predict", "transformers", (256,), ONCE),
    Case("qwen-moe", "lora", "liger", (16, 24, 32), Pace(3, 5, 1)),
    Case("gemma-4b", "lora", "liger", (12, 16, 22), SLOW),
    Case("llava-7b", "lora", "unsloth", (8, 13, 16), SLOW),
]
