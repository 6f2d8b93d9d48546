"""Lays a model out on the mesh: DTensors for tensor parallelism, FSDP2 for data parallelism and mixed precision."""

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

from vlm.models.trainable import is_adapter, part_of
from vlm.nn.experts import Experts, GroupedLinear
from vlm.nn.parameters import Declared, declared, local
from vlm.parallel.world import FSDP_DIMENSION, World
from vlm.recipe.schema import Recipe
from vlm.train.step_module import StepModule


def compute_dtype(recipe: Recipe) -> torch.dtype:
    return {"fp32": torch.float32, "fp16": torch.float16}.get(recipe.train.precision, torch.bfloat16)


def parallelize(step_module: StepModule, recipe: Recipe, world: World) -> None:
    """Gives the model zeroed storage, of which this rank has only its share."""
    model, layout = step_module.model, recipe.parallel
    tensors = declared(model)
    # Small updates would be lost to rounding in 16 bits, so FSDP keeps what trains in fp32 and computes on a copy.
    mixed = compute_dtype(recipe) != torch.float32 and recipe.train.optimizer_state == "fp32"

    def dtype_of(each: Declared) -> torch.dtype:
        return each.spec.dtype(torch.float32 if mixed and each.tensor.requires_grad else compute_dtype(recipe))

    def is_for_fsdp(name: str, each: Declared) -> bool:
        if each.spec.full_precision or not (world.dp > 1 or mixed or layout.offload):
            return False
        if each.tensor.requires_grad:
            # Alone, a layer casts its adapter for nothing. FSDP would spend more time on a block than a GPU does.
            return world.size > 1 or layout.offload or not is_adapter(name)
        if each.ep.size > 1:
            return layout.zero == 3 and (world.dp > layout.ep or layout.offload)
        # A frozen tower stays whole: with cached features, ranks do not run it in step with each other.
        return layout.zero == 3 and (part_of(name) != "vision" or model.trains_tower)

    outside = [each for name, each in tensors.items() if not is_for_fsdp(name, each)]
    for each in tensors.values():
        each.replace(_distributed(torch.empty(each.tensor.shape, dtype=dtype_of(each), device="meta"), each, world))
    if len(outside) < len(tensors):
        _fully_shard(step_module, {each.tensor for each in outside}, recipe, world, mixed)
    step_module.to_empty(device="cpu" if layout.offload else world.device)
    for each in outside if layout.offload else ():
        each.replace(_distributed(local(each.tensor.detach()).to(world.device), each, world))
    for each in tensors.values():
        local(each.tensor.detach()).zero_()


def mesh_of(each: Declared, world: World) -> DeviceMesh:
    return world.expert_mesh if each.ep.size > 1 else world.mesh


def fsdp_dimension(each: Declared, shards: int) -> int:
    """The first, but for a stack of experts that FSDP would have to pad with further ones."""
    shape = each.spec.local_shape(each.tp, each.ep)
    is_stack = isinstance(each.layer, GroupedLinear)
    return next((dim for dim, size in enumerate(shape) if is_stack and dim != each.spec.split and not size % shards), 0)


def _distributed(storage: Tensor, each: Declared, world: World) -> Tensor:
    if world.tp.size == 1 or each.is_buffer:
        return storage
    placement = Replicate() if each.spec.split is None else Shard(each.spec.split)
    return DTensor.from_local(storage, mesh_of(each, world)["tp"], [placement], run_check=False)


def _fully_shard(step_module: StepModule, outside: set[Tensor], recipe: Recipe, world: World, mixed: bool) -> None:
    layout = recipe.parallel
    compute, reduce = (compute_dtype(recipe), torch.float32) if mixed else (None, None)
    offload = CPUOffloadPolicy(pin_memory=world.device.type == "cuda") if layout.offload else OffloadPolicy()
    model = step_module.model
    divided = [module for module in model.modules() if isinstance(module, Experts) and module.ep.size > 1]
    placements = {
        each.tensor: Shard(fsdp_dimension(each, mesh_of(each, world)[FSDP_DIMENSION].size()))
        for each in declared(model).values()
        if isinstance(each.layer, GroupedLinear)
    }
    inner = [module for module in (*divided, *model.blocks()) if not outside.issuperset(module.parameters())]
    for module in [*inner, step_module]:
        mesh = world.expert_mesh if isinstance(module, Experts) else world.mesh
        unit = fully_shard(
            module,
            mesh=mesh["replicate", FSDP_DIMENSION] if mesh["replicate"].size() > 1 else mesh[FSDP_DIMENSION],
            shard_placement_fn=placements.get,
            # The embedding and the head are needed again the moment the forward pass ends.
            # A pipeline leaves all gathered after a backward pass, so it would save nothing here.
            reshard_after_forward=layout.zero == 3 and layout.pp == 1 and module is not step_module,
            mp_policy=MixedPrecisionPolicy(compute, reduce, cast_forward_inputs=False),
            offload_policy=offload,
            ignored_params={tensor for tensor in outside if isinstance(tensor, nn.Parameter)},
        )
        # The loss is already divided by the step's targets, so gradients are summed and not averaged.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
