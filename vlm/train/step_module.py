"""One step's loss, as the module that engines wrap."""

from functools import partial

import torch
from torch import Tensor, nn

from vlm.data.loader import Step
from vlm.models.model import AnyModel, Model
from vlm.models.trainable import BatchLoss
from vlm.nn.balance import WithLoss, sample_ends
from vlm.nn.experts import Routing
from vlm.objectives.objective import CrossEntropy
from vlm.train.stretch import own_stretch


class StepModule(nn.Module):
    """Micro-batches are called up by index, since a pipeline would cut any tensor argument into equal parts."""

    def __init__(self, model: AnyModel, device: torch.device, label_smoothing: float) -> None:
        super().__init__()
        self.model, self.device, self.label_smoothing = model, device, label_smoothing
        self.step = Step([], 0, 0)
        self.scale = 1.0  # of the loss, for the sake of gradients in fp16

    def forward(self, stream: Tensor | None = None, *, index: int) -> Tensor:
        """On the last stage, (1,): a micro-batch's share of the step's loss."""
        stage, step = self.model.stage, self.step
        loss: BatchLoss = partial(step.loss or CrossEntropy(step.targets, self.label_smoothing), index=index)
        model, on_host, stream = self.model, step.batches[index], None if stage.first else stream
        if isinstance(model, Model) and model.language.cp.size > 1:
            batch, loss = own_stretch(on_host, loss, model.language.cp, model.config, self.device)
        else:
            batch = on_host.to(self.device)
        if isinstance(model, Model) and model.balance and torch.is_grad_enabled():
            routings: dict[int, Routing] = {}
            output = model(batch, stream, loss, routings)
            samples = int(sample_ends(on_host.boundaries).sum())
            balancing = model.balance.add(routings, batch, samples, model.language.cp)
            # Every tensor-parallel rank computes all of it, and their gradients are summed.
            balancing = balancing / (max(step.targets, 1) * model.language.tp.size)
            output = self._with_gradient_of(balancing, output)
        else:
            output = model(batch, stream, loss)
        return output.view(1) * self.scale if stage.last else output

    def _with_gradient_of(self, balancing: Tensor, output: Tensor) -> Tensor:
        """The output keeps its value, so that the loss which a run reports is the objective's alone."""
        if not balancing.requires_grad:
            return output
        if self.model.stage.last:
            return output + (balancing - balancing.detach())
        return WithLoss.apply(output, balancing * self.scale)
