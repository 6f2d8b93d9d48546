"""The peer of Unsloth. It runs only on a GPU."""

from unsloth import FastVisionModel  # it patches transformers, and must come first

# isort: split
from typing import Any

import torch
from torch import Tensor

from benchmarks.finetuning.batches import Inputs
from benchmarks.finetuning.cases import LORA_RANK
from benchmarks.finetuning.peer import Finetuner
from benchmarks.finetuning.trial import Trial
from benchmarks.results import Result


class Unsloth(Finetuner):
    def load(self) -> Any:
        in_4_bits = self.trial.case.method == "qlora"
        recompute = {"use_gradient_checkpointing": "unsloth" if in_4_bits else False}  # only where memory is short
        model, _ = FastVisionModel.from_pretrained(
            str(self.trial.model), max_seq_length=4096, dtype=torch.bfloat16, load_in_4bit=in_4_bits, **recompute
        )
        assert getattr(model, "is_loaded_in_4bit", False) == in_4_bits, "without bitsandbytes, Unsloth loads 16 bits"
        model = FastVisionModel.get_peft_model(
            model, finetune_vision_layers=False, r=LORA_RANK, lora_alpha=2 * LORA_RANK, lora_dropout=0, **recompute
        )
        FastVisionModel.for_training(model, **recompute)
        return model

    def loss(self, batch: Inputs) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):  # as in its trainer
            return super().loss(batch)


def measure(trial: Trial) -> Result:
    return Unsloth(trial).measure()
