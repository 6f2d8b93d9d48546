"""The peer of transformers, Liger's kernels and peft."""

from typing import Any

import peft
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from benchmarks.finetuning import card
from benchmarks.finetuning.cases import LORA_RANK
from benchmarks.finetuning.peer import Finetuner
from benchmarks.finetuning.trial import Trial
from benchmarks.results import Result

# Experts keep transformers' grouped products. For dense Qwen3-VL, Liger's SwiGLU is off unless it is asked for.
OPTIONS = {"qwen3_vl": {"swiglu": True}, "qwen3_vl_moe": {"swiglu": False}}


def apply_liger(model_type: str, fused_loss: bool) -> None:
    from liger_kernel.transformers import monkey_patch

    if model_type == "idefics3":  # Liger knows the same model only under its other name
        from liger_kernel.transformers.model.smolvlm import lce_forward
        from transformers import Idefics3ForConditionalGeneration

        Idefics3ForConditionalGeneration.forward, model_type = lce_forward, "llama"
    apply = monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN[model_type]
    apply(fused_linear_cross_entropy=fused_loss, **OPTIONS.get(model_type, {}))


def load_with_liger(trial: Trial, fused_loss: bool = True) -> Any:
    if card.ON_GPU:  # its kernels run nowhere else
        apply_liger(AutoConfig.from_pretrained(trial.model).model_type, fused_loss)
    options = {"experts_implementation": "grouped_mm"} if trial.workload.experts else {}
    model = AutoModelForImageTextToText.from_pretrained(
        trial.model, dtype=torch.bfloat16, device_map=card.DEVICE, **options
    )
    if trial.case.method != "full":
        adapters = peft.LoraConfig(
            r=LORA_RANK,
            lora_alpha=2 * LORA_RANK,
            target_modules=r".*(language|text)_model.*_proj",
            target_parameters=["experts.gate_up_proj", "experts.down_proj"] if trial.workload.experts else None,
        )
        return peft.get_peft_model(model, adapters, autocast_adapter_dtype=False).train()  # fp32 adapters are slower
    model.get_encoder(modality="image").requires_grad_(False)
    for name, module in model.named_modules():
        if name.endswith(("visual.merger", "visual.deepstack_merger_list")):  # Qwen's projector, inside its tower
            module.requires_grad_(True)
    return model.train()


class Liger(Finetuner):
    def load(self) -> Any:
        return load_with_liger(self.trial)


def measure(trial: Trial) -> Result:
    return Liger(trial).measure()
