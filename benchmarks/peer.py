"""The peer: transformers with Liger's kernels at their fastest, which is bf16 weights with fused AdamW, samples
sorted by length, no padding mask, and inputs that are already on the GPU."""

import time

import torch
from liger_kernel.transformers import apply_liger_kernel_to_llama, apply_liger_kernel_to_llava
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, CLIPVisionConfig, LlamaConfig, LlavaConfig

from benchmarks.workloads import IMAGE_ID, IMAGE_SIZE, Sample, Workload
from vlm.batch import IGNORE_INDEX
from vlm.models.config import ModelConfig


def time_steps(workload: Workload, config: ModelConfig, steps: int, device: str = "cuda") -> list[float]:
    """The seconds of each optimizer step."""
    model = build(workload, config, device)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)
    seconds = []
    for step in range(1, steps + 1):
        samples = sorted(workload.step(step, config.language.vocabulary), key=lambda sample: len(sample.ids))
        size, targets = workload.peer_micro_batch, sum(sample.answer for sample in samples)
        batches = [collate(samples[start : start + size], device) for start in range(0, len(samples), size)]
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for batch in batches:
            model(**batch, use_cache=False, num_items_in_batch=targets).loss.backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - start)
    return seconds


def build(workload: Workload, config: ModelConfig, device: str) -> nn.Module:
    apply_liger_kernel_to_llama()
    apply_liger_kernel_to_llava()
    language, vision = config.language, config.vision
    text = LlamaConfig(
        vocab_size=language.vocabulary,
        hidden_size=language.width,
        intermediate_size=language.mlp_width,
        num_hidden_layers=language.layers,
        num_attention_heads=language.heads,
        num_key_value_heads=language.key_heads,
        tie_word_embeddings=language.tied,
    )
    if vision is None:
        with torch.device(device):
            return AutoModelForCausalLM.from_config(text, dtype=torch.bfloat16).train()
    tower = CLIPVisionConfig(
        hidden_size=vision.width,
        intermediate_size=vision.mlp_width,
        num_hidden_layers=vision.layers,
        num_attention_heads=vision.heads,
        image_size=vision.image_size,
        patch_size=vision.patch_size,
    )
    whole = LlavaConfig(
        vision_config=tower, text_config=text, image_token_index=IMAGE_ID, tie_word_embeddings=language.tied
    )
    with torch.device(device):
        model = AutoModelForImageTextToText.from_config(whole, dtype=torch.bfloat16)
    model.requires_grad_(workload.trains_decoder)
    model.model.vision_tower.requires_grad_(False)
    model.model.multi_modal_projector.requires_grad_(True)
    return model.train()


def collate(samples: list[Sample], device: str) -> dict[str, Tensor]:
    """Padding on the right needs no mask under causal attention."""
    ids = pad_sequence([torch.from_numpy(sample.ids) for sample in samples], True, padding_value=IMAGE_ID + 1)
    labels = torch.full_like(ids, IGNORE_INDEX)
    for row, sample in enumerate(samples):
        answer = slice(len(sample.ids) - sample.answer, len(sample.ids))
        labels[row, answer] = ids[row, answer]
    batch = {"input_ids": ids.to(device), "labels": labels.to(device)}
    if samples[0].image is not None:
        batch["pixel_values"] = torch.randn(len(samples), 3, IMAGE_SIZE, IMAGE_SIZE, device=device).bfloat16()
    return batch
