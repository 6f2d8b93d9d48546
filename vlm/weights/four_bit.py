"""Weights in 4 bits: as bitsandbytes stores them, and on their way into a model's layers.

To all but such a layer, a 4-bit weight is the matrix that it stands for.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vlm.errors import InputError
from vlm.kernels.four_bit import BLOCK, Kind, dequantize, pack, packed_bytes, quantize, require_bitsandbytes
from vlm.models.trainable import Trainable
from vlm.nn.parameters import local
from vlm.weights.lazy import LazyTensor, Updated, Weights, computed, with_update

STATE = ".quant_state.bitsandbytes__"  # and the kind, after a weight's name: JSON in a tensor of bytes
STATISTICS = (".absmax", ".quant_map")
NESTED = (".nested_absmax", ".nested_quant_map")  # where the statistics are quantized too
UPDATE = (".update_a", ".update_b")


@dataclass(frozen=True)
class FourBit(LazyTensor):
    kind: Kind
    stored: Weights  # by what follows the weight's name


def is_four_bit(config: Mapping[str, Any]) -> bool:
    """From the entries of config.json."""
    settings = config.get("quantization_config")
    return isinstance(settings, dict) and bool(settings.get("load_in_4bit") or settings.get("_load_in_4bit"))


def kind_of(weight: LazyTensor | None) -> Kind | None:
    """If it is stored in 4 bits, whatever has been added to those."""
    return base.kind if weight and isinstance(base := _base(weight), FourBit) else None


def from_stored(tensors: Weights, where: str) -> Weights:
    """One tensor for the several that a file has of a 4-bit weight, or of one whose update is kept apart."""
    weights = dict(tensors)
    for key in filter(lambda key: STATE in key, tensors):
        name = key.partition(STATE)[0]
        stored = {end: weights.pop(name + end) for end in ("", *STATISTICS, *NESTED) if name + end in weights}
        weights[name] = _four_bit(stored | {key.removeprefix(name): weights.pop(key)}, f"{where} has {name}")
    for name in [key.removesuffix(UPDATE[0]) for key in tensors if key.endswith(UPDATE[0])]:
        down, up = (weights.pop(name + end) for end in UPDATE)
        weights[name] = with_update(weights[name], down, up, 1.0)
    return weights


def to_stored(weights: Weights, is_quantized: bool) -> Weights:
    """The other way round. Quantizing would round an update away, so there it is not merged."""
    tensors: Weights = {}
    for name, tensor in weights.items():
        if isinstance(tensor, Updated) and (is_quantized or kind_of(tensor)):
            tensors |= {name + UPDATE[0]: tensor.down, name + UPDATE[1]: tensor.up}
            tensor = tensor.base
        stored = tensor.stored if isinstance(tensor, FourBit) else {"": tensor}
        tensors |= {name + end: each for end, each in stored.items()}
    return tensors


def quantize_layers(model: Trainable, weights: Weights, to_nf4: bool) -> None:
    """Of the decoder's blocks, those layers that come in 4 bits stay so. If none does, `to_nf4` takes them all."""
    layers = model.decoder_linears()
    kinds = {name: kind for name in layers if (kind := kind_of(weights.get(f"{name}.weight")))}
    if to_nf4 and not kinds:
        require_bitsandbytes()
        kinds = dict.fromkeys(layers, "nf4")
    for name, kind in kinds.items():
        weight = weights.get(f"{name}.weight")
        layers[name].quantize(kind, weight.down.shape[0] if isinstance(weight, Updated) else 0)
    model.redeclare()


def packed_for(model: Trainable, weights: Weights) -> Weights:
    """The tensors of its 4-bit layers. Each matrix is read and quantized only when its turn comes."""
    tensors = {}
    for name, layer in model.linears().items():
        if layer.four_bit is None:
            continue
        weight, device = weights[f"{name}.weight"], local(layer.packed).device
        size = packed_bytes(math.prod(weight.shape))
        tensors[f"{name}.packed"] = computed((size,), partial(_packed, _base(weight), device), torch.uint8)
        if isinstance(weight, Updated):
            tensors |= {name + UPDATE[0]: weight.down, name + UPDATE[1]: weight.up}
    return tensors


def _base(weight: LazyTensor) -> LazyTensor:
    return weight.base if isinstance(weight, Updated) else weight


def _packed(weight: LazyTensor, device: torch.device) -> Tensor:
    return _repacked(weight.stored) if isinstance(weight, FourBit) else quantize(weight.read(), device)


def _repacked(stored: Weights) -> Tensor:
    """With the same codes, and the statistics in fp32."""
    from bitsandbytes import functional

    tensors = {end[1:]: each.read() for end, each in stored.items() if end}
    state = functional.QuantState.from_dict(tensors, torch.device("cpu"))
    absmax = (
        functional.dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    )
    return pack(stored[""].read(), absmax)


def _four_bit(stored: Weights, subject: str) -> FourBit:
    require_bitsandbytes()
    try:
        state = json.loads(next(each for end, each in stored.items() if STATE in end).read().numpy().tobytes())
        shape, dtype, kind = tuple(state["shape"]), getattr(torch, state["dtype"]), state["quant_type"]
        if state["blocksize"] != BLOCK or kind not in ("nf4", "fp4"):
            raise InputError(f"{subject} as {kind} in blocks of {state['blocksize']}. Use the unquantized model.")
        is_whole = stored.keys() >= {*STATISTICS, *(NESTED if "nested_offset" in state else ())}
        sizes = stored[""].nbytes, stored[".absmax"].shape
        is_whole &= sizes == (math.ceil(math.prod(shape) / 2), (math.ceil(math.prod(shape) / BLOCK),))
    except (ValueError, LookupError, TypeError, AttributeError):
        is_whole = False
    if not is_whole:
        raise InputError(f"{subject} in 4 bits, but not all that it takes to read them. Copy or download it again.")
    whole = computed(shape, lambda: dequantize(_repacked(stored), list(shape), kind, dtype), dtype)
    return FourBit(shape, dtype, whole.fetch, kind, stored)
