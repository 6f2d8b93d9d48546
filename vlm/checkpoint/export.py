"""`vlm export`: any model that we can open, as a folder for transformers or peft."""

from pathlib import Path

import torch

from vlm.checkpoint.blueprint import open_model
from vlm.checkpoint.huggingface.adapter import write_adapter
from vlm.checkpoint.huggingface.write import write_model
from vlm.checkpoint.specs import merged
from vlm.errors import InputError, RunError, did_you_mean
from vlm.files import filling, user_path

DTYPES = {"auto": None, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def export_model(model: str | Path, out: str | Path, *, adapter: bool = False, dtype: str = "auto") -> Path:
    """Writes a run, a checkpoint or a model of transformers to a new folder, a shard at a time.

    LoRA adapters are merged, or with `adapter` written for peft. With `auto`, each tensor keeps its own dtype.
    """
    target = user_path(out).resolve()
    if dtype not in DTYPES:
        raise InputError(f"The dtype cannot be {dtype}. {did_you_mean(str(dtype), DTYPES)}")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder. Name a new one, or remove it first.")
    blueprint = open_model(model)
    if adapter and blueprint.lora is None:
        raise InputError(f"{model} was not trained with train.lora, so it has no adapter. Export it whole.")

    try:
        with filling(target) as scratch:
            if adapter:
                write_adapter(scratch, blueprint, DTYPES[dtype], published_as=target)
            else:
                write_model(scratch, blueprint, merged(blueprint.weights, blueprint.lora), DTYPES[dtype])
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise InputError(f"{out} cannot be made: {error}. Name a folder that you can write to.") from None
    except OSError as error:
        raise RunError(f"{out} could not be written: {error}. Make room, or name another folder.") from None
    return target
