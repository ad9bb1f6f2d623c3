"""Trainer, Accelerate, PEFT and Lightning, with the real libraries."""

import os

import accelerate
import lightning
import peft
import pytest
import torch
import transformers

import rmm_fx
from benchmarks import architectures
from rmm_fx import Reason
from rmm_fx.backend import late_outputs
from rmm_fx.diagnostics.memory import saved_bytes
from tests.support import heads
from tests.support.costs import pretend_that_chunks_pay
from tests.support.interfaces import rmm
from tests.support.models import DEVICE, Stack, checkpointed, randn, weights_of
from tests.support.processes import python
from tests.support.statistics import close, noisy_names, varies

OPTIONS = {"compiler": "aot_eager", "layers": {"*.layers.0.mlp": {"sketch": "exact"}}}


@pytest.fixture(autouse=True)
def _forget_accelerates_global_state(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def varying(model, loss):
    """The parameters whose gradient differs between passes over one batch."""
    passes = []
    for _ in range(3):
        model.zero_grad()
        loss().backward()
        passes.append({name: p.grad for name, p in model.named_parameters() if p.grad is not None})
    return {name for name in passes[0] if varies([found[name] for found in passes])}


def expected(model):
    return {name for name in weights_of(model) if "layers." in name and "layers.0.mlp" not in name}


@pytest.mark.parametrize("checkpointing", [False, True])
def test_trainer_trains_evaluates_and_saves(tmp_path, checkpointing):
    model, batch = architectures.build("llama", DEVICE)
    rows = [{key: value[row].cpu() for key, value in batch.items()} for row in range(8)]
    model.compile(backend="rmm", options=OPTIONS)
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=5,
        learning_rate=3e-3,
        gradient_checkpointing=checkpointing,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before - 0.3
    assert varying(model.train(), lambda: model(**batch).loss) == expected(model)

    trainer.save_model()
    if checkpointing:
        load = (
            "import sys, transformers; model = transformers.AutoModel.from_pretrained(sys.argv[1]);"
            "print(model.norm.weight.sum().item(), 'rmm_fx' in sys.modules)"
        )
        total, imported = python("-c", load, tmp_path).split()
        assert (float(total), imported) == (
            pytest.approx(model.model.norm.weight.sum().item()),
            "False",
        )


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}])
def test_accelerate_with_mixed_precision(checkpointing):
    model, batch = architectures.build("llama", DEVICE)
    if checkpointing:
        model.gradient_checkpointing_enable(checkpointing)
    model.compile(backend="rmm", options=OPTIONS)
    prepared = accelerate.Accelerator(mixed_precision="bf16").prepare(model)
    assert varying(model, lambda: prepared(**batch).loss) == expected(model)


@pytest.mark.parametrize("dropout", [0.0, pytest.param(0.1, marks=pytest.mark.slow)])
def test_lora_sketches_adapters_from_the_first_block_and_saves_memory(dropout):
    model, batch = architectures.build("llama", DEVICE)
    config = peft.LoraConfig(
        target_modules="all-linear", lora_dropout=dropout, init_lora_weights=False
    )
    model = peft.get_peft_model(model, config)
    report = rmm_fx.explain(model, policy=rmm_fx.Policy(ratio=4), **batch)
    sketched = {f"{layer.name}.weight" for layer in report.layers if layer.sketched}
    narrow = {f"{layer.name}.weight" for layer in report.layers if layer.reason is Reason.NARROW}
    assert sketched | narrow == {name for name, p in model.named_parameters() if p.requires_grad}
    assert narrow
    assert all("lora_B" in name for name in narrow)
    compiled = rmm(model)
    assert saved_bytes(model, lambda: compiled(**batch)) < 0.8 * report.inductor_saved_bytes
    if not dropout:
        assert varying(model, lambda: compiled(**batch).loss) == sketched


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_trainer_with_checkpointing_autocast_and_varying_lengths(tmp_path, lora):
    """Trainer runs the model through Accelerate, so this covers both."""
    model, batch = architectures.build("llama", DEVICE)
    if lora:
        config = peft.LoraConfig(r=32, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    model.compile(backend="rmm", options=OPTIONS)
    rows = [
        {key: value[row, :length].cpu() for key, value in batch.items()}
        for length in (24, 20, 28)
        for row in range(8)
    ]
    arguments = transformers.TrainingArguments(
        tmp_path,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        gradient_checkpointing=True,
        bf16=True,
        use_cpu=DEVICE == "cpu",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    trained = {name for name in expected(model) if model.get_parameter(name).requires_grad}
    assert len(trained) == (22 if lora else 11)
    shorter = {key: value[:, :22].contiguous() for key, value in batch.items()}
    assert varying(model.train(), lambda: model(**shorter, use_cache=False).loss) == trained


class Lit(lightning.LightningModule):
    def __init__(self, **stack):
        super().__init__()
        self.net, self.seen = Stack(2, **stack), []

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def on_before_optimizer_step(self, optimizer):
        self.seen.append({name: p.grad.clone() for name, p in self.net.named_parameters()})

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)


@pytest.mark.filterwarnings("ignore:.*(num_workers|many workers)")
@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(
    ("precision", "stack"), [("32-true", {}), ("bf16-mixed", {"call": checkpointed})]
)
def test_lightning(whole, precision, stack):
    module = Lit(**stack)
    options = {"compiler": "aot_eager", "layers": {"*.layers.0": {"sketch": "exact"}}}
    batches = [randn(128, 16).cpu(), *[randn(200, 16).cpu()] * 2]
    if not whole:
        module.net.compile(backend="rmm", options=options)
    trainer = lightning.Trainer(max_epochs=1, devices=1, barebones=True, precision=precision)
    trainer.fit(
        torch.compile(module, backend="rmm", options=options) if whole else module,
        torch.utils.data.DataLoader(batches, batch_size=None),
    )
    _, first, second = module.seen
    assert {name for name in first if not close(first[name], second[name])} == {
        "layers.1.up.weight",
        "layers.1.down.weight",
    }


def test_fabric():
    model = Stack(2)
    compiled = rmm(model, layers={"layers.0": {"sketch": "exact"}})
    prepared = lightning.Fabric(devices=1).setup(compiled)
    assert noisy_names(model, prepared, randn(128, 16)) == {
        "layers.1.up.weight",
        "layers.1.down.weight",
    }


@pytest.fixture
def logits_read(monkeypatch):
    """For each forward pass that returns late logits, whether they have been computed since."""
    families, make = [], late_outputs.late_logits

    def noting(*arguments):
        logits = make(*arguments)
        families.append(logits.promise.family)
        return logits

    pretend_that_chunks_pay(monkeypatch, rows=64)
    monkeypatch.setattr(late_outputs, "late_logits", noting)
    return lambda: [family.read for family in families]


def lora_with_head(model):
    targets = ["q_proj", "lm_head"]
    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    )


@pytest.mark.parametrize(
    ("adapt", "settings"),
    [(None, {"gradient_checkpointing": True}), (lora_with_head, {"bf16": True})],
    ids=["checkpointing", "lora head in bf16"],
)
def test_trainer_never_computes_the_logits(tmp_path, logits_read, adapt, settings):
    """Accumulating makes Trainer pass `num_items_in_batch`."""

    def last_loss(compiled):
        model, batch = architectures.build("llama", DEVICE, num_hidden_layers=1)
        model = adapt(model) if adapt else model
        if compiled:
            model.compile(backend="rmm", options={"compiler": "aot_eager", "sketch": "exact"})
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=2,
            gradient_accumulation_steps=2,
            per_device_train_batch_size=4,
            learning_rate=1e-2,
            report_to=[],
            disable_tqdm=True,
            use_cpu=DEVICE == "cpu",
            save_strategy="no",
            **settings,
        )
        rows = [{key: value[row].cpu() for key, value in batch.items()} for row in range(8)]
        return transformers.Trainer(model, arguments, train_dataset=rows).train().training_loss

    assert last_loss(True) == pytest.approx(last_loss(False), rel=1e-3 if adapt else 1e-5)
    assert logits_read() == [False] * 4


def test_accelerates_cast_outside_the_compiled_code_computes_no_logits(logits_read):
    model, batch = architectures.build("llama", DEVICE, num_hidden_layers=1)
    compiled = rmm(model, sketch="exact")
    output = accelerate.Accelerator(mixed_precision="bf16").prepare(compiled)(**batch)
    output.loss.backward()
    assert output.logits.dtype == torch.float32
    assert logits_read() == [False]


def test_lightning_never_computes_the_logits(logits_read):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = heads.Language()

        def training_step(self, inputs):
            return dict(zip(("loss", "logits"), self.net(*inputs), strict=True))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    data = torch.utils.data.DataLoader([heads.batch()] * 2, batch_size=None)
    trainer = lightning.Trainer(max_epochs=1, devices=1, barebones=True)
    trainer.fit(rmm(Module(), sketch="exact"), data)
    assert logits_read() == [False] * 2
