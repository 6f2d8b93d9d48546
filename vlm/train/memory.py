"""What the ranks decide together from the memory that they have."""

import math
import platform
import shlex

import torch
from torch import Tensor

from vlm.console import log
from vlm.errors import InputError
from vlm.kernels.allocator import gpu_memory
from vlm.kernels.support import triton_lacks
from vlm.models.model import AnyModel
from vlm.parallel.world import World, device_name
from vlm.train.fitting import MemoryPlan, choose
from vlm.train.footprint import GIB, Device, copied_for_answers, footprint, tokens_that_fit
from vlm.train.hardware import host_memory, peak_rate
from vlm.train.job import Job
from vlm.train.pipeline import multiplications
from vlm.train.search import fastest_fit
from vlm.weights.source import PRECISIONS, resolve_precision

NEEDS_LESS = (
    "These need less: train.lora, train.optimizer_state=bf16, parallel.zero=3 with more ranks, parallel.tp, cp or ep, "
    "a lower data.max_length."
)
LAUNCH_SECONDS = 0.006  # that a slow host takes for the kernels of a block with adapters
USUAL_RATE = 150e12  # FLOP/s, for a GPU that we do not know
WITH_GRAPHS = 1.3  # on what grows with the tokens, since graphs lend their memory to nothing else


def device_of(device: torch.device, ranks: int) -> Device:
    """As it is now. The ranks on a CPU share its memory."""
    if device.type == "cuda":
        return Device("cuda", not triton_lacks(device), gpu_memory(device))
    return Device("cpu", False, host_memory() / ranks)


def plan_memory(job: Job, model: AnyModel, world: World) -> MemoryPlan:
    """For this rank's model, before it has storage. All ranks get the plan that suits the tightest of them."""
    device = device_of(world.device, world.size)
    own, longest = footprint(job, model, device), job.least_budget

    def most_tokens(recompute: bool) -> int:
        return min(world.gather(tokens_that_fit([own], device.capacity, recompute)))

    plan = choose(job, device.kind, most_tokens)
    if most_tokens(plan.recompute) >= longest:
        return plan
    # Activations are an estimate, which a budget of the user's overrules.
    needed = sum(own.state.values()) if job.recipe.train.token_budget else own.peak(longest, plan.recompute)
    needed, device = max(world.gather((needed, device)), key=lambda each: each[0] / each[1].memory)
    if needed <= device.memory:
        log.warning(f"The model may not fit in memory. {_remedy(job, device)}")
        return plan
    sizes = f"{needed / GIB:.3g} GiB, and a rank has {device.memory / GIB:.3g}"
    others = " CUDA_VISIBLE_DEVICES leaves out a GPU that is small or busy." * (
        device.kind == "cuda" and world.size > 1
    )
    raise InputError(f"This run does not fit in memory: it needs {sizes}. {_remedy(job, device)}{others}")


def suits_replay(job: Job, model: AnyModel, plan: MemoryPlan, world: World) -> bool:
    """Whether CUDA graphs can hold the decoder's blocks, have room, and spare the GPU a wait. It has no storage yet."""
    if not job.may_replay or world.device.type != "cuda" or triton_lacks(world.device):
        return False
    # Those of a usual micro-batch. If a fuller one has no room, the run goes on without graphs.
    device, tokens = device_of(world.device, 1), job.step_tokens // math.ceil(job.step_tokens / plan.token_budget)
    rate = peak_rate(device_name(world.device), job.recipe.train.precision) or USUAL_RATE
    waits = 2 * multiplications(model.decoder_blocks()[0]) * tokens / rate < LAUNCH_SECONDS
    return waits and footprint(job, model, device).peak(tokens, plan.recompute, WITH_GRAPHS) <= device.capacity


def require_room_for_start(weights: list[Tensor], world: World) -> None:
    """GRPO's KL term has each rank keep the first values of its trained weights on the host."""
    own = platform.node()
    sizes = world.gather((own, sum(each.nbytes for each in weights)))
    needed = sum(size for machine, size in sizes if machine == own)
    fault = (
        f"train.grpo.beta keeps {needed / GIB:.3g} GiB of first weights on a machine that has "
        f"{host_memory() / GIB:.3g}. Use train.lora or parallel.zero=1, or set it to 0."
    )
    if first := world.first(fault if needed > Device("cpu", False, host_memory()).capacity else None):
        raise InputError(first)


def _remedy(job: Job, device: Device) -> str:
    leaner = fastest_fit(job, device)
    if leaner.fits and leaner.overrides:
        return f"It fits with: {shlex.join(leaner.overrides)}"
    if job.recipe.parallel.pp > 1:
        return f"{NEEDS_LESS} A pipeline needs less with a lower train.batch_size, more parallel.dp, and under 1f1b."
    return NEEDS_LESS


def shrink(plan: MemoryPlan, tokens: int, job: Job) -> MemoryPlan | None:
    """The plan to try next, if there is one, when a micro-batch of so many tokens did not fit."""
    tokens, longest = min(tokens, plan.token_budget), job.least_budget
    if tokens > longest:
        return MemoryPlan(max(longest, tokens * 2 // 3), plan.recompute)
    if plan.recompute or job.recipe.train.recompute is False:
        return None
    return MemoryPlan(longest, recompute=True)


def can_gather(job: Job) -> bool:
    """Whether each rank can answer questions alone with the weights that train, once ZeRO has gathered them."""
    return job.recipe.parallel.tp == job.recipe.parallel.pp == job.recipe.parallel.ep == 1


def scoring_fault(job: Job, model: AnyModel, world: World) -> str | None:
    """Why a whole model has no room beside a rank's share, if it must."""
    if not (parameters := copied_for_answers(job)):
        return None
    size, device = PRECISIONS[resolve_precision("auto", world.device)].itemsize, device_of(world.device, world.size)
    copy, everyones = size * parameters, world.gather(footprint(job, model, device).spare(device.capacity))
    # A gathered model is on every rank, and a loaded one on the first. A CPU's ranks draw on one memory.
    free = min(everyones) if can_gather(job) else sum(everyones) if device.kind == "cpu" else everyones[0]
    if copy <= free:
        return None
    return (
        f"On this layout, eval needs a whole copy of the model on one rank. That takes {copy / GIB:.3g} GiB, "
        f"and training leaves {max(free, 0) / GIB:.3g}. Set eval=null and run `vlm eval` on the checkpoints, "
        "or use a layout without tp, pp, ep and ZeRO 3, which needs no copy."
    )
