"""Writes the calculated table of docs/scaling.md, with the code of `vlm plan`."""

import re
from pathlib import Path

from vlm import load_recipe
from vlm.console import quiet
from vlm.recipe.schema import Recipe
from vlm.tools.plan import A_RECENT_GPU, CUDA_CONTEXT
from vlm.train.fitting import Fit, fit
from vlm.train.footprint import GIB, Device
from vlm.train.job import prepare
from vlm.train.search import fastest_fit

PAGE = Path(__file__).with_name("scaling.md")
GPU = Device("cuda", has_triton=True, memory=80 * GIB - CUDA_CONTEXT)
QWEN3_MOE = {"family": "qwen3_moe", "kv_heads": 4, "head_dim": 128, "vocab_size": 151936}
DECODERS = {
    "7B": {"base": "llama-7b"},
    "70B": {"base": "llama-7b", "width": 8192, "layers": 80, "heads": 64, "kv_heads": 8, "mlp_width": 28672},
    "235B": QWEN3_MOE
    | {"width": 4096, "layers": 94, "heads": 64, "experts": {"count": 128, "top_k": 8, "width": 1536}},
}
STEP_TOKENS = 1024 * 4096
# The model, a sample's tokens and the layout. Where that is a number of GPUs, the plan chooses one.
ROWS: list[tuple[str, int, str | int]] = [
    ("7B", 4096, "dp=8"),
    ("7B", 4096, "dp=8 zero=3"),
    ("7B", 4096, 8),
    ("7B", 4096, 512),
    ("7B", 1048576, 64),
    ("70B", 4096, "dp=8 zero=3"),
    ("70B", 4096, 64),
    ("70B", 4096, "dp=512 zero=3"),
    ("70B", 4096, 512),
    ("70B", 131072, 64),
    ("235B", 4096, "dp=64 zero=3"),
    ("235B", 4096, 64),
    ("235B", 4096, "dp=512 ep=8 zero=3"),
    ("235B", 4096, 512),
    ("235B", 131072, 512),
]
HEADER = """\
| Model | Sample | GPUs | Layout | Micro-batch | State | Activations | Peak | Traffic |
|---|--:|--:|---|--:|--:|--:|--:|---|
"""


def recipe_for(decoder: dict[str, object], length: int, samples: int, layout: str) -> Recipe:
    """In `layout`, `dp=2` stands for `parallel.dp=2`."""
    data, train = {"train": "random", "max_length": length}, {"steps": 1000, "batch_size": samples}
    overrides = [each if "." in each else f"parallel.{each}" for each in layout.split()]
    return load_recipe({"model": {"language": decoder}, "data": data, "train": train}, overrides)


def row(model: str, length: int, layout: str | int) -> str:
    is_chosen = isinstance(layout, int)
    words = f"dp={layout}" if is_chosen else str(layout)
    with quiet():
        job = prepare(recipe_for(DECODERS[model], length, STEP_TOKENS // length, words), hardware=[A_RECENT_GPU])
        found = (fastest_fit if is_chosen else fit)(job, GPU)
    parts, peak = found.parts, _gib(sum(found.parts.values()))
    cells = [
        model,
        f"{length:,}",
        str(job.recipe.parallel.ranks),
        f"**{_layout(found)}**" if is_chosen else _layout(found),
        f"{found.plan.token_budget:,}" + "\\*" * found.plan.recompute,
        _gib(sum(parts.get(name, 0) for name in ("weights", "gradients", "optimizer"))),
        _gib(parts.get("activations", 0)),
        peak if found.fits else f"({peak})",
        ", ".join(f"{key} {_gib(size)}" for key, size in found.traffic.items()),
    ]
    return f"| {' | '.join(cells)} |\n"


def _layout(found: Fit) -> str:
    layout = found.job.recipe.parallel
    sizes = [f"{key}={size}" for key in ("dp", "cp", "tp", "pp", "ep") if (size := getattr(layout, key)) > 1]
    others = [each for each in found.overrides if not each.startswith("parallel.")]
    return " ".join([*sizes, f"zero={layout.zero}", *others])


def _gib(size: float) -> str:
    return f"{size / GIB:,.0f}" if size >= 9.95 * GIB else f"{size / GIB:.1f}"


if __name__ == "__main__":
    table = HEADER + "".join(row(*each) for each in ROWS)
    page = re.sub(re.escape(HEADER) + r"(\|.*\n)*", lambda _: table, PAGE.read_text(encoding="utf-8"))
    PAGE.write_text(page, encoding="utf-8")
