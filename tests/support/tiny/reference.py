"""What transformers alone makes of a tiny model."""

from itertools import dropwhile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import cross_entropy
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForImageTextToText, AutoProcessor


def picture(width: int, height: int) -> Image.Image:
    colours = np.random.default_rng([width, height]).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((width, height))


class InFloat64(TorchFunctionMode):
    """transformers casts to fp32 in its norms, routers and recurrences, even in a model that is in float64."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widened(each):
            return torch.float64 if each is torch.float32 else each

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(widened, args), **{key: widened(each) for key, each in (kwargs or {}).items()})


class Reference:
    def __init__(self, folder: Path):
        self.processor = AutoProcessor.from_pretrained(folder)
        self.model, loading = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
        if loading["missing_keys"]:
            raise ValueError(f"transformers does not load all that it saved: {sorted(loading['missing_keys'])[:3]}")

    def inputs(self, images: list, question: str, answer: str | None = None):
        """Without an answer, the prompt."""
        if not self.processor.chat_template:
            return self._without_template(images, question, answer)
        parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": question}]
        turns = [{"role": "user", "content": parts}]
        if answer is not None:
            turns.append({"role": "assistant", "content": [{"type": "text", "text": answer}]})
        inputs = self.processor.apply_chat_template(
            turns,
            add_generation_prompt=answer is None,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            enable_thinking=False,
        )
        return inputs.to(torch.float32)  # Llama 4's pixels come as bfloat16

    def answer(self, images: list, question: str, length: int) -> str:
        prompt = self.inputs(images, question)
        prompt.pop("labels", None)
        ids = self.model.generate(**prompt, max_new_tokens=length, do_sample=False)
        return self.processor.tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)

    @torch.no_grad()
    def loss(self, samples: list[tuple[list, str, str]]) -> float:
        """The mean over all targets of the samples, which are images, a question and an answer."""
        losses = []
        for images, question, answer in samples:
            inputs, start = self._with_targets(images, question, answer)
            logits = self.model(**inputs).logits[0, start - 1 : -1]
            losses.append(cross_entropy(logits, inputs["input_ids"][0, start:], reduction="none"))
        return torch.cat(losses).mean().item()

    def exercise(self) -> None:
        """Raises unless the model trains and answers, and its logits depend on the image."""
        one, other = (self.inputs([image], "What?", "This") for image in (picture(90, 60), picture(90, 60).rotate(180)))
        output = self.model(**{"labels": one["input_ids"], **one})
        output.loss.backward()
        if not output.loss.isfinite() or torch.allclose(output.logits[0, -1], self.model(**other).logits[0, -1]):
            raise ValueError("its logits do not follow the image")
        self.answer([picture(60, 130), picture(300, 200)][: 2 if self.processor.chat_template else 1], "What?", 2)

    def _with_targets(self, images: list, question: str, answer: str) -> tuple[dict, int]:
        """The prompt as it is asked, then the answer up to its stop token, and where the answer starts."""
        prompt, inputs = self.inputs(images, question)["input_ids"][0].tolist(), self.inputs(images, question, answer)
        inputs.pop("labels", None)
        whole, decode = inputs["input_ids"][0].tolist(), self.processor.tokenizer.decode
        shared = next((n for n, token in enumerate(prompt) if whole[n] != token), len(prompt))
        rest = whole[shared:]
        if shared < len(prompt):  # LLaVA-OneVision spaces its prompt otherwise than a finished answer
            rest = list(dropwhile(lambda token: decode(token).isspace(), rest))
        stops = np.atleast_1d(self.model.generation_config.eos_token_id).tolist()
        if not set(stops) & set(rest):
            stop = next((token for token in stops if token in prompt), stops[0])  # GLM's is the user's role
            rest = [*(rest[:-1] if decode(rest[-1]).isspace() else rest), stop]
        ids = prompt + rest[: 1 + next(n for n, token in enumerate(rest) if token in stops)]
        inputs = _columns(inputs, torch.arange(len(ids)).clamp_max(len(whole) - 1))
        return inputs | {"input_ids": torch.tensor([ids])}, len(prompt)

    def _without_template(self, images: list, question: str, answer: str | None):
        if self.model.config.model_type == "paligemma":
            shown = images or [picture(8, 8)]  # its processor insists on one
            inputs = self.processor(images=[shown], text=[question], suffix=answer, return_tensors="pt")
            if images:
                return inputs
            del inputs["pixel_values"]
            return _columns(inputs, inputs["input_ids"][0] != self.processor.image_token_id)
        if self.model.config.model_type == "got_ocr2":  # its processor writes the only prompt that it knows
            return self.processor(images=images, return_tensors="pt")
        if self.model.config.model_type == "chameleon":
            question = self.processor.image_token * len(images) + question
        return self.processor(images=images, text=question + (answer or ""), return_tensors="pt")


def _columns(inputs, chosen: torch.Tensor) -> dict:
    """Of every input that has an entry for each token."""
    shape = inputs["input_ids"].shape
    return {
        key: value[:, chosen] if torch.is_tensor(value) and value.shape[:2] == shape else value
        for key, value in inputs.items()
    }
