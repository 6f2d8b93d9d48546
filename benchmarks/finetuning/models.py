"""Writes a workload's model as a folder of transformers: random bf16 weights, and the family's real processor."""

from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from benchmarks.finetuning.cases import Workload
from benchmarks.finetuning.samples import TOKEN_SIDE
from benchmarks.finetuning.tokenizer import word_tokenizer
from vlm.files import publishing

LOGIT_SPREAD = 10
STATISTICS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def write_model(workload: Workload, folder: Path) -> None:
    config, processor = FAMILIES[workload.family](workload)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    for weight in model.parameters():
        if weight.ndim > 1 and not weight.any():  # Gemma's projector starts at zero, and would hide the images
            torch.nn.init.normal_(weight, std=0.02)
    if workload.endless:
        _never_end(model, processor.tokenizer)
    with publishing(folder) as scratch:
        model.save_pretrained(scratch)
        processor.save_pretrained(scratch)


@torch.no_grad()
def _never_end(model: Any, tokenizer: Any) -> None:
    """Special tokens get a logit of 0, and the others' logits spread so far that one of them always wins."""
    head = model.get_output_embeddings().weight
    head[tokenizer.all_special_ids] = 0
    model.get_decoder().norm.weight.fill_(LOGIT_SPREAD / head.float().norm(dim=1).mean())


def qwen(workload: Workload) -> tuple[Any, Any]:
    marks = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    marks |= {f"vision_{side}_token": f"<|vision_{side}|>" for side in ("start", "end")}
    tokenizer = _tokenizer(marks, "<|im_start|>", eos_token="<|im_end|>", pad_token="<|endoftext|>")
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    layers, width, mlp_width, heads = workload.tower
    tower = {"depth": layers, "hidden_size": width, "intermediate_size": mlp_width, "num_heads": heads}
    if workload.family != "qwen3_5":
        kind, text = transformers.Qwen3VLConfig, {"head_dim": 128, "rope_parameters": rope}
        tower["deepstack_visual_indexes"] = [layers * quarter // 4 - 1 for quarter in (1, 2, 3)]
    else:
        rope |= {"mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
        linear_heads = dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2 * workload.decoder.heads)
        kind, text = transformers.Qwen3_5Config, {"head_dim": 256, "rope_parameters": rope, **linear_heads}
    if workload.experts:
        kind, (chosen, count) = transformers.Qwen3VLMoeConfig, workload.experts
        text |= {
            "num_experts_per_tok": chosen,
            "num_experts": count,
            "moe_intermediate_size": workload.decoder.mlp_width,
        }
    config = kind(
        text_config=_decoder(workload, tokenizer) | text,
        vision_config=tower | {"out_hidden_size": workload.decoder.width},
        tie_word_embeddings=workload.tied,
        **{f"{name}_id": tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()},
    )
    areas = {"shortest_edge": workload.image_tokens[2] * TOKEN_SIDE**2, "longest_edge": 16384 * TOKEN_SIDE**2}
    images = transformers.Qwen2VLImageProcessor(patch_size=TOKEN_SIDE // 2, size=areas, **STATISTICS)
    template = _template("<|im_start|>", "<|im_end|>", "<|vision_start|><|image_pad|><|vision_end|>", "assistant")
    videos = transformers.Qwen3VLVideoProcessor()
    return config, transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=template)


def gemma3(workload: Workload) -> tuple[Any, Any]:
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = _tokenizer(marks, "<start_of_turn>", bos_token="<bos>", eos_token="<end_of_turn>", pad_token="<pad>")
    rope = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    }
    side = workload.tower_side
    tokens = (side // 14 // 4) ** 2  # patches are pooled four by four
    config = transformers.Gemma3Config(
        text_config=_decoder(workload, tokenizer) | {"head_dim": 256, "sliding_window": 1024, "rope_parameters": rope},
        vision_config=_tower(workload, patch_size=14) | {"vision_use_head": False},
        mm_tokens_per_image=tokens,
        tie_word_embeddings=workload.tied,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()},
    )
    images = transformers.Gemma3ImageProcessor(size={"height": side, "width": side}, **STATISTICS)
    template = "{{ bos_token }}" + _template("<start_of_turn>", "<end_of_turn>", "<start_of_image>", "model")
    return config, transformers.Gemma3Processor(images, tokenizer, chat_template=template, image_seq_length=tokens)


def llava(workload: Workload) -> tuple[Any, Any]:
    tokenizer = _tokenizer({"image_token": "<image>"}, "<s>", eos_token="</s>", pad_token="<pad>")
    side = workload.tower_side
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**_decoder(workload, tokenizer), max_position_embeddings=4096),
        vision_config=transformers.CLIPVisionConfig(**_tower(workload, patch_size=14)),
        image_token_index=tokenizer.image_token_id,
        image_seq_length=(side // 14) ** 2,
        tie_word_embeddings=workload.tied,
    )
    return config, transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": side}, crop_size=side),
        tokenizer,
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_template("<s>", "</s>", "<image>", "assistant"),
    )


def idefics3(workload: Workload) -> tuple[Any, Any]:
    """As SmolVLM-256M, whose processor enlarges an image to four times the tile before it shrinks it."""
    marks = {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>", "global_token": "<global-img>"}
    tokenizer = _tokenizer(marks, "<|im_start|>", eos_token="<end_of_utterance>", pad_token="<|im_end|>")
    side, rope = workload.tower_side, {"rope_type": "default", "rope_theta": 1e5}
    text = {"model_type": "llama", "rope_parameters": rope, "rms_norm_eps": 1e-5, "max_position_embeddings": 8192}
    config = transformers.Idefics3Config(
        text_config=_decoder(workload, tokenizer) | text,
        vision_config=_tower(workload, patch_size=16),
        scale_factor=4,
        image_token_id=tokenizer.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
        tie_word_embeddings=workload.tied,
    )
    sizes = {"size": {"longest_edge": 4 * side}, "max_image_size": {"longest_edge": side}}
    images = transformers.Idefics3ImageProcessor(
        do_image_splitting=False, resample=Image.LANCZOS, **sizes, **STATISTICS
    )
    template = _template("<|im_start|>", "<end_of_utterance>", "<image>", "assistant")
    return config, transformers.Idefics3Processor(images, tokenizer, (side // 16 // 4) ** 2, template)


FAMILIES = {"gemma3": gemma3, "llava": llava, "idefics3": idefics3}
FAMILIES |= dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5"), qwen)


def _tokenizer(marks: dict[str, str], turn_start: str, **usual: str) -> Any:
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=word_tokenizer(), extra_special_tokens=marks, **usual
    )
    tokenizer.add_tokens([turn_start], special_tokens=True)
    return tokenizer


def _tower(workload: Workload, patch_size: int) -> dict[str, Any]:
    keys = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"
    return dict(zip(keys, workload.tower, strict=True), image_size=workload.tower_side, patch_size=patch_size)


def _decoder(workload: Workload, tokenizer: Any) -> dict[str, Any]:
    layers, width, mlp_width, heads = workload.decoder
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_attention_heads": heads,
        "num_key_value_heads": workload.kv_heads,
        "vocab_size": workload.vocabulary,
        "tie_word_embeddings": workload.tied,
        **{key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")},
    }


def _template(start: str, end: str, image: str, assistant: str) -> str:
    return (
        "{% for message in messages %}"
        f"{start}{{{{ ('{assistant}' if message.role == 'assistant' else message.role) + '\\n' }}}}"
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        f"{{{{ '{image}' if part.type == 'image' else part.text }}}}"
        f"{{% endfor %}}{{% endif %}}{end}\n{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{start}{assistant}\n{{% endif %}}"
    )
