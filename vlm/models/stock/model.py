"""A model of transformers, as one that our engines can shard and train."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from vlm.batch import Arrangement, Batch
from vlm.kernels.four_bit import dequantize
from vlm.models.stock.config import StockConfig
from vlm.models.stock.head import Head, TiedHead
from vlm.models.stock.skeleton import OTHER_SENSES, Skeleton, path_of, skeleton_of
from vlm.models.trainable import BatchLoss, Forward, Stack, Trainable, adapt, part_of, summed_cross_entropy
from vlm.nn.linear import Linear
from vlm.nn.parameters import Declared, Layer, Spec, zeros
from vlm.parallel.stage import Stage
from vlm.parallel.tensor import ALONE
from vlm.recipe.schema import Lora

ROUTERS = re.compile(r"gate|router|shared_expert_gate")  # layers that choose experts, which adapters leave alone
PLAIN_LINEARS = ("Linear", "FalconLinear")  # other subclasses compute more than a product
FOR_ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # cuDNN plans for each
MOST_PATCHES = 16  # for one token, in a tower that does not say


class StockLinear(Linear):
    """In place of one of their blocks' layers, which so get our adapters and float8."""

    def __init__(self, theirs: nn.Linear) -> None:
        super().__init__(theirs.in_features, theirs.out_features, zeros, bias=theirs.bias is not None)
        self.in_features, self.out_features = theirs.in_features, theirs.out_features
        self.computes_in = torch.float32

    def __getattr__(self, name: str) -> Any:
        """Some of their blocks read a layer's weight, mostly for its dtype."""
        if name == "weight" and self.__dict__.get("four_bit"):
            return dequantize(self.packed, self.shape, self.four_bit, self.computes_in)
        return super().__getattr__(name)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.reshape(-1, self.in_features)).view(*x.shape[:-1], self.out_features)


class StockModel(Trainable):
    """Only the decoder's blocks are sharded one by one. Ranks do not run a tower in step with each other."""

    def __init__(self, config: StockConfig, lora: Lora | None = None) -> None:
        super().__init__()
        self.config, self.lora, self.stage = config, lora, Stage(range(config.language.layers))
        self.skeleton = skeleton = Skeleton(config)
        self.stock, self.trains_tower = skeleton.stock, config.has_tower
        self.stored_buffers: Mapping[str, Tensor] = {}
        """Those that come with the weights, by our names. They never change, so no engine gets to know of them."""
        self.watch: Callable[[Tensor], None] | None = None
        """Is shown the head's input at the batch's rows."""
        self.takes_left_padding: bool | None = None
        """Once that has been tried."""
        self.blocks_run = 0
        """Of the decoder, since the model was built."""
        self.dtype = torch.float32
        """What it computes in, once it has run."""
        self._recompute, self._buffers_placed = False, False
        self._in_fp32 = _fp32_pattern(self.stock)
        self._own_attention = {each: each.config._attn_implementation for each in _attention_owners(skeleton)}
        self.arrange("single")

        linear = self.stock.get_submodule(skeleton.head_path)
        self.stock.set_submodule(
            skeleton.head_path, TiedHead(linear, skeleton.embedding) if skeleton.is_tied else Head(linear)
        )
        self._forwards = {block: block.forward for block in (*skeleton.blocks, *skeleton.tower_blocks)}
        for block in self._forwards:
            block.forward = partial(self._run, block)
        linears = self._take_linears()
        if lora is not None:
            adapt(linears, lora, config.has_tower)
        self.redeclare()

    def redeclare(self) -> None:
        self.declarations = dict(self._declare())
        in_blocks = set(self.skeleton.blocks.modules())
        self._optional = [
            each
            for name, each in self.declarations.items()
            if each.layer not in in_blocks and part_of(name) != "language"
        ]

    @property
    def head(self) -> Head:
        return self.stock.get_submodule(self.skeleton.head_path)

    @property
    def can_pack(self) -> bool:
        """Ours replaces their `sdpa` alone. A model that does without computes something else.

        Attention in fixed chunks counts them from the start of the row, which no short sample would show.
        """
        has_chunks = getattr(self.config.theirs.get_text_config(), "attention_chunk_size", None)
        return self._own_attention.get(self.skeleton.decoder) == "sdpa" and not has_chunks

    def arrange(self, arrangement: Arrangement) -> None:
        """Prepares for batches of this kind. With `single`, nothing differs from how transformers runs the model."""
        from vlm.models.stock.attention import FOR_DECODERS, FOR_TOWERS

        self.arrangement = arrangement
        for module, own in self._own_attention.items():
            is_decoder = module is self.skeleton.decoder
            is_ours = own == "sdpa" and (arrangement == "packed" if is_decoder else arrangement != "single")
            ours = FOR_DECODERS if is_decoder else FOR_TOWERS
            module.config._attn_implementation_internal = ours if is_ours else own

    def forward(self, batch: Batch, stream: Tensor | None = None, loss: BatchLoss = summed_cross_entropy) -> Tensor:
        from vlm.models.stock.attention import packed_as

        self.place_buffers(batch.ids.device)
        with packed_as(batch.boundaries) if self.arrangement == "packed" else nullcontext():
            first, *others = map(self._hidden, batch.calls)
        hidden = (torch.cat([first, *others]) if others else first).index_select(0, batch.rows)
        if self.watch is not None:
            self.watch(hidden)
        return loss(self.head, hidden, batch)

    def place_buffers(self, device: torch.device) -> None:
        """Engines empty or round buffers along with the weights, so they are put in only once the model runs."""
        if self._buffers_placed:
            return
        self.dtype = self.head.weight.dtype
        for layer in self.linears().values():
            cast(StockLinear, layer).computes_in = self.dtype
        fresh = Skeleton(self.config, self.dtype)
        for path, made in fresh.stock.named_buffers(remove_duplicate=False):
            module, _, attribute = path.rpartition(".")
            dtype = torch.float32 if made.is_floating_point() and self._in_fp32.search(path) else made.dtype
            value = self.stored_buffers.get(fresh.named(path), made)
            setattr(self.stock.get_submodule(module), attribute, value.to(device, dtype, copy=True))
        self._buffers_placed = True

    def forget_positions(self) -> None:
        """Some models keep where the last batch ended, for its next tokens."""
        if hasattr(self.stock.base_model, "rope_deltas"):
            self.stock.base_model.rope_deltas = None

    def blocks(self) -> list[nn.Module]:
        return list(self.skeleton.blocks)

    decoder_blocks = blocks

    def set_recomputation(self, recompute: bool) -> None:
        self._recompute = recompute

    def compile_blocks(self, compiler: Callable[..., Forward]) -> None:
        self._forwards = {block: _for_any_length(compiler(forward)) for block, forward in self._forwards.items()}

    def stacks(self, keeps_inputs: bool) -> list[Stack]:
        theirs, skeleton = self.config.theirs, self.skeleton
        text, vision = theirs.get_text_config(), getattr(theirs, "vision_config", None)
        experts = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 1
        stacks = [Stack(len(skeleton.blocks), text.hidden_size, max(_kept(each, experts) for each in skeleton.blocks))]
        if blocks := skeleton.tower_blocks:
            width = max(min(each.shape[-2:], default=1) for each in blocks[-1].parameters())
            patches = (getattr(vision, "spatial_merge_size", None) or 0) ** 2 or MOST_PATCHES
            stacks.append(Stack(len(blocks) * self.trains_tower, width, _kept(blocks[-1], 1), patches))
        return stacks

    def _hidden(self, inputs: Mapping[str, Any]) -> Tensor:
        """(tokens, width), as the head gets them."""
        # A run that has left fp16 still gets its pixels so.
        inputs = tree_map_only(Tensor, lambda x: x.to(self.dtype) if x.dtype == torch.float16 else x, inputs)
        with self._listening():
            logits, heard = self.stock(**inputs, use_cache=False, return_dict=True).logits, self.head.heard
        assert heard is not None, "the model has not called its head"
        if self.head.form is None:
            self.head.learn_form(logits.detach(), self.skeleton.name)
        return heard.flatten(0, -2)

    def _can_train(self, name: str) -> bool:
        """peft has no place for a loose parameter."""
        return not OTHER_SENSES.search(name) and not (self.lora and self.skeleton.is_loose(path_of(name)))

    def _run(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        forward = self._forwards[block]
        if block in self.skeleton.blocks:
            self.blocks_run += 1
            forward = sdpa_kernel(FOR_ANY_LENGTH)(forward)
        elif kwargs.get("max_seqlen") and self.arrangement != "single":
            kwargs["max_seqlen"] = 1  # our attention does not read it, and each value would be compiled anew
        if self._recompute and torch.is_grad_enabled():
            return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)
        return forward(*args, **kwargs)

    @contextmanager
    def _listening(self) -> Iterator[None]:
        head = self.head
        head.listens = True
        self.forget_positions()
        optional = [each.tensor for each in self._optional if each.tensor.requires_grad]
        # Otherwise it is one that asks for a gradient, so that the first block shares the others' compiled code.
        zero = _ZeroOf.apply(*optional) if optional else torch.zeros((), requires_grad=True)
        try:
            with self.skeleton.embedding.register_forward_hook(lambda _module, _ids, output: output + zero):
                yield
        finally:
            head.listens, head.heard = False, None

    def _take_linears(self) -> list[tuple[str, Linear]]:
        inside = {module for block in self._forwards for module in block.modules()}
        taken: list[tuple[str, Linear]] = []
        for path, module in list(self.stock.named_modules()):
            is_router = ROUTERS.fullmatch(path.rpartition(".")[2]) or ".router." in path
            if (
                type(module).__name__ in PLAIN_LINEARS
                and module in inside
                and not is_router
                and not self._in_fp32.search(path)
            ):
                self.stock.set_submodule(path, linear := StockLinear(module))
                taken.append((self.skeleton.named(path), linear))
        return taken

    def _declare(self) -> Iterator[tuple[str, Declared]]:
        for path, tensor in self.stock.named_parameters():
            owner, _, attribute = path.rpartition(".")
            module = self.stock.get_submodule(owner)
            # No engine shards a single number.
            in_fp32 = not tensor.dim() or bool(self._in_fp32.search(path))
            spec = Spec(tuple(tensor.shape), zeros, decays=tensor.dim() > 1, full_precision=in_fp32)
            spec = module.specs[attribute] if isinstance(module, Layer) else spec
            yield self.skeleton.named(path), Declared(module, attribute, spec, ALONE)


class _ZeroOf(torch.autograd.Function):
    """A zero that depends on these parameters. Added to the embeddings, it makes a batch without an image go through
    the same backward pass as any other. As the first node it comes last, and releases their gradients in one order.
    """

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.shapes = [(each.shape, each.dtype) for each in parameters]
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(grad.new_zeros(shape, dtype=dtype) for shape, dtype in ctx.shapes)


def stock_specs(config: StockConfig) -> dict[str, Spec]:
    """Every tensor that comes from a file, with a tied one once."""
    skeleton = skeleton_of(config)
    return {skeleton.named(path): Spec(tuple(each.shape), zeros) for path, each in skeleton.stock.state_dict().items()}


def _for_any_length(forward: Forward) -> Forward:
    """Any size may vary but that of the features, which come last in a tensor of floats."""

    def call(*args: Any, **kwargs: Any) -> Tensor:
        for tensor in tree_leaves((args, kwargs)):
            for dim in range(tensor.dim() - tensor.is_floating_point()) if isinstance(tensor, Tensor) else ():
                torch._dynamo.maybe_mark_dynamic(tensor, dim)
        return forward(*args, **kwargs)

    return call


def _attention_owners(skeleton: Skeleton) -> list[Any]:
    """The decoder, and a tower that takes all its images as one stream."""
    modules = [module for block in skeleton.tower_blocks[:1] for module in block.children()]
    is_packed = any("cu_seqlens" in inspect.signature(module.forward).parameters for module in modules)
    return [each for each in (skeleton.decoder, skeleton.tower if is_packed else None) if hasattr(each, "config")]


def _fp32_pattern(stock: Any) -> re.Pattern[str]:
    """Matches the tensors that the model keeps in fp32 beside bf16."""
    return re.compile("|".join(name.replace("*", ".*") for name in stock._keep_in_fp32_modules_strict or ()) or "(?!)")


def _kept(block: nn.Module, experts: int) -> float:
    """A block keeps about what goes into its matrices and comes out."""
    shapes = [each.shape for each in block.modules() if isinstance(each, Linear)]
    others = (module.parameters(recurse=False) for module in block.modules() if not isinstance(module, Linear))
    shapes += [list(each.shape) for own in others for each in own if each.dim() > 1]
    return sum(sum(shape[-2:]) * (experts if len(shape) == 3 else 1) for shape in shapes)
