"""The whole GPU path, with compiled blocks and FSDP2 under NCCL, against fp32 on the CPU."""

from contextlib import closing

import pytest
import torch

from tests.support.compare import assert_same_tensors
from tests.support.models import gradient_shards
from tests.support.recipes import metrics, tiny_recipe
from vlm import chat, load_recipe, train_model
from vlm.data.loader import Loader, Packing, TileCollator
from vlm.evaluate import Scorer
from vlm.kernels.gemm import has_kernel
from vlm.models.model import Model
from vlm.nn.block import Residual
from vlm.nn.parameters import materialize
from vlm.parallel.world import joined
from vlm.train.job import prepare
from vlm.train.trainer import Trainer, fill

pytestmark = pytest.mark.gpu

WIDE = "model.language={base: llama-tiny, width: 256, heads: 4, kv_heads: 4, mlp_width: 512}"
FUSED = (
    "model.language={base: llama-tiny, layers: 2, width: 1024, heads: 16, kv_heads: 4, mlp_width: 1280, "
    "vocab_size: 1100, tied: true}"
)
CASES = {  # the kind of recipe, its settings, and how far a gradient may be off
    "vlm": ("vlm", ["model.language=llama-tiny", "train.freeze=[]"], 0.03),
    "lora": ("vlm", ["train.lora={rank: 4}", "train.recompute=true", "train.optimizer_state=bf16"], 0.03),
    "bf16 state": ("llama", ["model.language=llama-tiny", "train.optimizer_state=bf16"], 0.03),
    "fp8": ("llama", [WIDE, "train.precision=fp8"], 0.2),
    "fused": ("llama", [FUSED], 0.03),
    "fused, bf16 state": ("vlm", [FUSED, "train.optimizer_state=bf16", "train.recompute=true"], 0.03),
    "fused fp8": ("llama", [FUSED, "train.precision=fp8"], 0.2),
    "fused fp8, frozen": ("vlm", [FUSED, "train.precision=fp8", "train.freeze=[vision, language]"], 0.2),
    "fused lora": ("vlm", [FUSED, "train.lora={rank: 16}"], 0.03),
    "fused, not compiled": ("llama", [FUSED, "train.compile=null"], 0.03),
    "fused lora, not compiled": ("vlm", [FUSED, "train.lora={rank: 16}", "train.compile=null"], 0.03),
    "fused lora, recomputed": ("llama", [FUSED, "train.lora={rank: 4}", "train.recompute=true"], 0.03),
    "fused lora, fp8": ("llama", [FUSED, "train.lora={rank: 16}", "train.precision=fp8"], 0.2),
    "gpt2": ("gpt2", ["model.language=gpt2-tiny"], 0.03),
    "mamba": ("mamba", ["model.language=mamba-tiny"], 0.03),
    "fp32 offloaded": ("llama", ["train.precision=fp32", "parallel.offload=true", "train.compile=false"], 1e-4),
}


def compiled(tmp_path, kind, settings):
    """A run as short as these would not compile by itself."""
    return prepare(load_recipe(tiny_recipe(tmp_path, kind), ["train.compile=true", *settings]))


def gradients_on_the_cpu(trainer):
    job, model = trainer.job, Model(trainer.job.source.config, lora=trainer.job.recipe.train.lora)
    materialize(model)
    model.freeze(job.recipe.train.freeze)
    fill(job.source, trainer.projector_start, model)
    with closing(Loader(job.dataset, TileCollator(job.source.processor.pixels), Packing(10_000), 0, 1)) as loader:
        step = loader.step(1)
    (sum(map(model, step.batches)) / step.targets).backward()
    return {name: shard for name, (*_, shard) in gradient_shards(model).items()}


@pytest.mark.parametrize("case", CASES)
def test_gradients_match_the_cpus(tmp_path, case):
    kind, settings, tolerance = CASES[case]
    job = compiled(tmp_path, kind, settings)
    with joined(job.recipe.parallel) as world:
        trainer = Trainer(job, world)
        fuses = FUSED in settings and has_kernel(world.device)
        assert all(
            (type(block.around_mlp) is not Residual) == fuses for block in trainer.model.language.blocks.values()
        )
        with closing(trainer.loader):
            trainer.engine.backward(trainer.loader.step(1))
        actual = {name: shard.tensor.cpu() for name, shard in trainer.engine.gradients().items()}
        assert_same_tensors(actual, gradients_on_the_cpu(trainer), tolerance)
        assert trainer.engine.update(1, 1.0).isfinite()


def test_a_later_run_takes_its_traces_from_the_cache(tmp_path):
    job, counts = compiled(tmp_path, *CASES["fused lora, recomputed"][:2]), torch._dynamo.utils.counters
    for _ in range(2):
        torch.compiler.reset()
        counts.clear()
        with joined(job.recipe.parallel) as world, closing((trainer := Trainer(job, world)).loader):
            trainer.engine.backward(trainer.loader.step(1))
            actual = {name: shard.tensor.cpu() for name, shard in trainer.engine.gradients().items()}
    assert counts["aot_autograd"]["autograd_cache_hit"] and not counts["aot_autograd"]["autograd_cache_bypass"]
    assert_same_tensors(actual, gradients_on_the_cpu(trainer), 0.03)


@pytest.mark.parametrize("case", ["bf16 state", "fused", "fused fp8", "fused lora, fp8"])
def test_later_steps_neither_compile_nor_wait_for_the_gpu(tmp_path, case):
    job = compiled(tmp_path, "llama", CASES[case][1])
    with joined(job.recipe.parallel) as world:
        trainer = Trainer(job, world)
        trainer.loader.change_packing(token_budget=100_000)
        with closing(trainer.loader):
            steps = [trainer.loader.pack(job.dataset.step(1) * copies) for copies in (1, 5, 200)]
            steps.append(trainer.loader.pack(job.dataset.step(2)[:1]))
        trainer.train(1, steps[0])
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.compiler.set_stance("fail_on_recompile"):
                results = [trainer.train(number, step) for number, step in enumerate(steps[1:], 2)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert torch.stack(results).isfinite().all()


@pytest.mark.parametrize(
    ("case", "compiles"), [("lora", True), ("lora", False), ("fused lora", False), ("fused fp8, frozen", True)]
)
def test_replayed_steps_match_those_that_are_launched(tmp_path, case, compiles):
    kind, settings, tolerance = CASES[case]
    job = compiled(
        tmp_path, kind, [*settings, f"train.compile={compiles}", "train.token_budget=1024", "train.batch_size=14"]
    )
    with joined(job.recipe.parallel) as world, closing((trainer := Trainer(job, world)).loader):
        replay = trainer.replay
        for weight in trainer.trained_weights():
            weight.add_(0.02 * torch.randn_like(weight))  # or half of the adapters have no gradient

        def gradients(step, replay):
            trainer.model.language.replay = replay
            trainer.engine.backward(step)
            found = {name: shard.tensor.cpu() for name, shard in trainer.engine.gradients().items()}
            trainer.engine.discard_step()
            return found

        for number, samples in enumerate([14, 3, 14, 9, 2, 14, 9], 1):
            step = trainer.loader.pack(list(job.dataset.step(number))[:samples] * (number % 3 + 1))
            assert_same_tensors(gradients(step, replay), gradients(step, None), tolerance)
            if number == 5:
                replay.release()
        assert replay._graphs


@pytest.mark.parametrize(
    "settings", [["model.language=llama-tiny", "train.lr=3e-3"], [FUSED, "train.precision=fp8"]], ids=["tiny", "fused"]
)
def test_a_run_learns_resumes_and_chats(tmp_path, settings):
    recipe = load_recipe(tiny_recipe(tmp_path), [*settings, "train.steps=30", "data.valid_fraction=0.2"])
    train_model(recipe)
    run = train_model(recipe, ["train.steps=32", "train.allow_changes=true"]).output
    losses = metrics(run, "loss")[:, 0]
    assert len(losses) == 32
    assert losses[-1] < losses[0] / 2
    assert chat(run, "abc.", tmp_path / "0.png", max_new_tokens=8)


@pytest.mark.parametrize("case", ["lora", "fused"])
def test_scoring_needs_no_second_model_and_no_new_graph(tmp_path, case):
    job = compiled(tmp_path, "vlm", [*CASES[case][1], f"eval.questions={tmp_path / 'train.json'}"])
    scorer = Scorer(job.recipe.eval, job.recipe.data, has_tower=True)

    def losses(scores):
        with joined(job.recipe.parallel) as world, closing((trainer := Trainer(job, world)).loader):
            step, results = trainer.loader.step(1), []
            for number in (1, 2, 3):
                if scores:
                    with torch.compiler.set_stance("fail_on_recompile"), trainer.for_inference() as model:
                        assert model.language.norm.weight.data_ptr() == trainer.model.language.norm.weight.data_ptr()
                        assert model.language.norm.weight.dtype == torch.bfloat16
                        scorer(model, job.source.processor)
                with torch.compiler.set_stance("fail_on_recompile" if number > 1 else "default"):
                    results.append(trainer.train(number, step).tolist())
            return results

    assert losses(scores=True) == losses(scores=False)


def test_a_step_survives_running_out_of_memory(tmp_path):
    settings = ["model.language=llama-tiny", "data.max_length=512", "train.batch_size=256", "train.compile=false"]
    data = ["data.train=random", "train.token_budget=131072", "train.recompute=false", "train.steps=2"]
    recipe = load_recipe(tiny_recipe(tmp_path, "llama"), settings + data)
    expected = metrics(train_model(recipe).output, "loss", "grad_norm")
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**29
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    failures = torch.cuda.memory_stats()["num_ooms"]
    try:
        actual = metrics(train_model(recipe.replace(output=str(tmp_path / "tight"))).output, "loss", "grad_norm")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failures
    assert actual == pytest.approx(expected, rel=1e-2)
