import logging
from types import SimpleNamespace

import torch

from vlm.train.compilation import compile_blocks


def test_the_compiler_does_not_spell_out_what_an_operators_inputs_come_from(monkeypatch, caplog):
    """Such a text doubles with every value that is used twice. Only torch 2.11 writes it with its log off."""
    from torch._inductor import config, graph, ir

    def operator(name):
        @torch.library.custom_op(f"tests::{name}", mutates_args=())
        def add(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
            return x + y

        add.register_fake(lambda x, y: torch.empty_like(x))
        return add

    first, second, described = operator("first_sum"), operator("second_sum"), []
    monkeypatch.setattr(ir.ExternKernel, "__str__", lambda node: described.append(node) or "")
    monkeypatch.setattr(graph, "log", logging.getLogger(__name__))
    model = SimpleNamespace(forward=lambda x: second(twice := first(x, x), twice))
    model.compile_blocks = lambda compiler: setattr(model, "forward", compiler(model.forward))
    compile_blocks(model)
    with caplog.at_level(logging.INFO, __name__), config.patch(force_disable_caches=True):
        assert model.forward(torch.ones(3)).tolist() == [4] * 3
    assert "second_sum" in caplog.text and not described
