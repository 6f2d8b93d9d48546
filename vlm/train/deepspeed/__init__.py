"""DeepSpeed's ZeRO as a second engine. The library itself is imported only by a recipe that asks for it."""

from importlib.util import find_spec

from vlm.errors import InputError
from vlm.models.model import AnyModel
from vlm.nn.parameters import declared
from vlm.recipe.schema import ParallelSection, Recipe
from vlm.train.deepspeed.file import ZERO, DeepSpeedFile
from vlm.train.deepspeed.settings import engine_settings

OR_TORCH = "or set parallel.engine=torch"


def check_engine(layout: ParallelSection) -> None:
    if layout.engine != "deepspeed":
        return
    if layout.pp > 1:
        raise InputError(f"The deepspeed engine has no pipelines. Remove parallel.pp={layout.pp}, {OR_TORCH}.")
    if layout.ep > 1:
        raise InputError(f"The deepspeed engine cannot divide experts. Remove parallel.ep={layout.ep}, {OR_TORCH}.")


def check_deepspeed(recipe: Recipe, model: AnyModel) -> None:
    """Refuses what this engine cannot do with a resolved recipe and the outline of its model."""
    layout, train = recipe.parallel, recipe.train
    if not layout.zero:
        raise InputError(f"The deepspeed engine runs ZeRO 1 to 3. Set parallel.zero to one of them, {OR_TORCH}.")
    if train.optimizer_state == "bf16":
        raise InputError(f"The deepspeed engine keeps fp32 moments. Remove train.optimizer_state=bf16, {OR_TORCH}.")
    if train.precision == "fp16":
        raise InputError(f"The deepspeed engine has no fp16. Set train.precision to bf16 or fp32, {OR_TORCH}.")
    if train.compile and layout.zero == 3:
        raise InputError(f"DeepSpeed's ZeRO 3 cannot free a compiled block's weights. Unset train.compile, {OR_TORCH}.")
    offloads_weights = DeepSpeedFile.read(layout.deepspeed).values.get(f"{ZERO}.offload_param.device") == "cpu"
    if offloads_weights and layout.zero < 3:
        raise InputError(f"{layout.deepspeed}: {ZERO}.offload_param needs stage 3, not {layout.zero}. Remove it.")
    fragile = [name for name, each in declared(model).items() if each.spec.full_precision and not each.is_buffer]
    if fragile and train.precision != "fp32" and (layout.zero < 3 or layout.offload or offloads_weights):
        raise InputError(
            f"{fragile[0]} has to stay in fp32, which DeepSpeed allows beside bf16 only under ZeRO 3 without offload. "
            f"Set parallel.zero=3 or train.precision=fp32, {OR_TORCH}."
        )
    if find_spec("deepspeed") is None:
        raise InputError(f"DeepSpeed is not installed. Run `pip install 'deepspeed>=0.20.3,<0.21'`, {OR_TORCH}.")

    from vlm.train.deepspeed.library import deepspeed

    try:
        deepspeed.DeepSpeedConfig(engine_settings(recipe, model))
    except (ValueError, TypeError, KeyError, AssertionError, deepspeed.DeepSpeedConfigError) as error:
        raise InputError(f"{layout.deepspeed}: DeepSpeed refuses it. {error}") from None
