"""Translates nanotron's YAML to a recipe. Files mix its generations, so each feature is detected by its key."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, NonNegativeInt, PositiveInt

from vlm.files import user_path
from vlm.recipe.nanotron.data import translate_data, translate_tokenizer
from vlm.recipe.nanotron.keys import BOOKKEEPING, SPEED_ONLY, Keys
from vlm.recipe.nanotron.model import translate_decoder, translate_precision
from vlm.recipe.nanotron.optimizer import translate_optimizer

__all__ = ["is_nanotron", "translate"]

OWN_SECTIONS = {"general", "parallelism", "tokens", "optimizer", "data_stages", "checkpoints"}
ALL_CHECKPOINTS = 1_000_000  # nanotron deletes none, whatever overrides make of the steps and the interval


def is_nanotron(mapping: Any) -> bool:
    """It takes two of nanotron's sections or its model, so that one stray key in a recipe is reported as such."""
    if not isinstance(mapping, dict):
        return False
    model = mapping.get("model")
    return (isinstance(model, dict) and "model_config" in model) or len(OWN_SECTIONS & set(mapping)) >= 2


def translate(mapping: dict[str, Any]) -> dict[str, Any]:
    """A recipe's raw mapping. Logs the keys that are not carried over, and refuses unsupported ones by name."""
    root = Keys(mapping)
    general, tokens, model = root.section("general"), root.section("tokens"), root.section("model")
    parallelism, optimizer = root.section("parallelism"), root.section("optimizer")
    checkpoints = root.section("checkpoints")
    steps, length = tokens.take("train_steps", PositiveInt), tokens.take("sequence_length", PositiveInt)

    parallel = _parallel(parallelism) | {"zero": optimizer.take("zero_stage", NonNegativeInt, 0)}
    decoder, mask_documents = translate_decoder(model, length)
    data = translate_data(root, length) | {"reset_at_documents": mask_documents}
    train = {
        "steps": steps,
        "seed": general.take("seed", NonNegativeInt, 42),
        "recompute": _recompute(parallelism),
        **_batches(tokens, parallel["dp"]),
        **translate_optimizer(optimizer, steps, decoder),
        **translate_precision(model, optimizer),
        **_saving(checkpoints, steps),
        **({"balance_loss": 0.0} if "experts" in decoder else {}),
    }
    recipe = {
        "model": {"language": decoder, "tokenizer": translate_tokenizer(root.section("tokenizer"), data)},
        "data": data,
        "train": train,
        "parallel": parallel,
        "output": _output(checkpoints, general),
    }
    _side_features(root, general)
    root.finish()
    return recipe


def _parallel(keys: Keys) -> dict[str, Any]:
    if keys.take("expert_parallel_size", PositiveInt, 1) > 1:
        keys.note(
            "the experts, if there are any, are sharded like all other weights, unless parallel.ep is set.",
            "expert_parallel_size",
        )
    keys.note(SPEED_ONLY, "tp_linear_async_communication", "tp_recompute_allgather", "moe_layer_recompute")
    any_case = BeforeValidator(lambda value: str(value).lower())
    mode = keys.take("tp_mode", Annotated[Literal["all_reduce", "reduce_scatter"], any_case], "all_reduce")
    return {
        **{axis: keys.take(axis, PositiveInt, 1) for axis in ("dp", "tp", "pp")},
        "cp": keys.take("context_parallel_size", PositiveInt, 1),
        "schedule": keys.take("pp_engine", Annotated[Literal["afab", "1f1b"], any_case], "afab"),
        "sequence_parallel": mode == "reduce_scatter",
    }


def _recompute(keys: Keys) -> bool | None:
    """Off becomes "when needed", which gives the same numbers and does not run out of memory."""
    by_layer, older_form = keys.take("recompute_layer", bool, False), keys.take("recompute_granularity", str, None)
    return True if by_layer or older_form else None


def _batches(keys: Keys, dp: int) -> dict[str, Any]:
    size = keys.take("micro_batch_size", PositiveInt) * keys.take("batch_accumulation_per_replica", PositiveInt, 1) * dp
    keys.note(
        f"with dp they make train.batch_size {size}, which is split to fit the memory at hand.",
        "micro_batch_size",
        "batch_accumulation_per_replica",
    )
    keys.note(BOOKKEEPING, "limit_test_batches")
    train = {"batch_size": size}
    if (every := keys.take("val_check_interval", int, -1)) > 0:
        train["valid_every"] = every
        keys.note("takes effect once data.valid or data.valid_fraction names the text.", "val_check_interval")
    if (batches := keys.take("limit_val_batches", int, 0)) > 0:
        train["valid_samples"] = batches * size
    return train


def _saving(keys: Keys, steps: int) -> dict[str, Any]:
    keys.note("the first weights follow from the seed, and are not saved.", "save_initial_state")
    keys.note(BOOKKEEPING, "save_final_state", "checkpoints_path_is_shared_file_system")
    resume = keys.take("resume_checkpoint_path", Path, None)
    if resume and (resume != keys.take("checkpoints_path", Path, None) or (resume / "latest.txt").exists()):
        remedy = "Convert it to transformers' format with nanotron, remove this key and set model.language=FOLDER."
        keys.refuse("resume_checkpoint_path", "reading nanotron's own checkpoints", remedy)
    keys.note(
        "running the same command again resumes, with the optimizer and the schedule.",
        "resume_checkpoint_path",
        "load_optimizer",
        "load_lr_scheduler",
    )
    every = keys.take("checkpoint_interval", PositiveInt, steps)
    return {"checkpoint_every": every, "keep_checkpoints": ALL_CHECKPOINTS}


def _output(checkpoints: Keys, general: Keys) -> str:
    """Relative to the working folder, as in nanotron, and the same on every launch, so that a run can resume."""
    run = re.sub(r"%date|%jobid", "", str(general.take("run", Any, ""))).strip("_-")
    fallback = Path("runs", re.sub(r"[^\w-]+", "_", run or str(general.take("project", Any, "nanotron"))))
    folder = checkpoints.take("checkpoints_path", str, str(fallback))
    path = user_path(folder).absolute()
    if folder.startswith("s3://"):
        checkpoints.refuse("checkpoints_path", "S3", "Name a local folder.")
    elif len(path.parts) > 2 and not (top := Path(*path.parts[:2])).exists():
        checkpoints.note(f"this machine has no {top}, so output defaults to {fallback}.", "checkpoints_path")
        path = fallback.absolute()
    return str(path)


def _side_features(root: Keys, general: Keys) -> None:
    general.note(BOOKKEEPING, "project", "run", "step", "consumed_train_samples", "consumed_train_tokens")
    general.note(BOOKKEEPING, "ignore_sanity_checks")
    in_metrics = "every step's loss, rate and time go to metrics.jsonl."
    general.note(in_metrics, "benchmark_csv_path")
    root.note(in_metrics, "logging", "metrics_logging")
    root.note("not run. Training is the same without.", "profiler", "lighteval")
    root.refuse("s3_upload", "S3")
    root.refuse("doremi", "DoReMi", "Remove it, and give the sources of data.train fixed weights.")
