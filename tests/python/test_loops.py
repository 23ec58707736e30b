"""The training loops that people already have."""

import copy
import functools
import warnings

import accelerate
import peft
import pytest
import torch
import transformers

import overspill
from support import (
    adamw_for,
    assert_same_weights,
    assert_trains_alike,
    language_loss,
    llama,
    mlp,
    pair,
    regression_loss,
    seeded,
    train,
)

pytestmark = pytest.mark.usefixtures("fresh_accelerate")

STOCK = {
    "AdamW": functools.partial(torch.optim.AdamW, eps=1e-5),
    "fused AdamW": functools.partial(torch.optim.AdamW, eps=1e-5, fused=True),
    "foreach Adam": functools.partial(torch.optim.Adam, eps=1e-5, foreach=True),
    "SGD": functools.partial(torch.optim.SGD, lr=0.5, momentum=0.9, weight_decay=0.01),
    "Adafactor": torch.optim.Adafactor,
}


@pytest.mark.parametrize("name", STOCK)
def test_a_stock_optimizer_is_right_and_warned_about(tight, name):
    def run(model):
        return train(model, STOCK[name](model.parameters()), regression_loss)

    with pytest.warns(UserWarning, match="outside the budget") as caught:
        assert_trains_alike(*pair(mlp(), tight), run=run)
    assert sum("outside the budget" in str(w.message) for w in caught) == 1


@pytest.mark.filterwarnings("ignore:.*outside the budget")
def test_sparse_gradients(tight):
    def run(model):
        optimizer = torch.optim.SparseAdam(model.parameters())
        for step in range(3):
            model(torch.tensor([step, 7], device=tight["device"])).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    assert_trains_alike(*pair(torch.nn.Embedding(500, 64, sparse=True), tight), run=run)


def test_our_optimizer_is_not_warned_about(tight):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*outside the budget")
        assert train(overspill.offload(llama(), **tight)).isfinite().all()


@pytest.mark.parametrize("frozen", [False, True])
def test_autocasts_copies_of_the_weights_are_not_kept_for_the_backward_pass(tight, frozen):
    """The batch is as large as a weight, so that its casts could be mistaken for one."""
    inputs, found = torch.randn(160, 160, device=tight["device"]), []
    for model in pair(mlp(), tight):
        model[1:].requires_grad_(not frozen)
        saved = []
        keeping = torch.autograd.graph.saved_tensors_hooks(
            lambda tensor, saved=saved: saved.append(tensor.numel()) or tensor.detach(), lambda x: x
        )
        with keeping, torch.autocast(tight["device"], torch.bfloat16):
            loss = model(inputs).float().square().sum()
        loss.backward()
        found.append((sum(saved), [p.grad.clone() for p in model.parameters() if p.requires_grad]))
    assert found[0][0] - found[1][0] == 11 * 160 * 160
    torch.testing.assert_close(found[1][1], found[0][1], atol=0, rtol=0)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_autocast_gives_the_same_gradients(tight, checkpointing):
    gradients = []
    for model in pair(llama(), tight):
        if checkpointing:
            model.gradient_checkpointing_enable()
        with torch.autocast(tight["device"], torch.bfloat16):
            loss = language_loss(model, 0)
            assert torch.is_autocast_cache_enabled()
        loss.backward()
        gradients.append([p.grad for p in model.parameters()])
    torch.testing.assert_close(*gradients, atol=0, rtol=0)


def test_fp16_with_a_gradient_scaler(tight):
    def run(model):
        optimizer = adamw_for(model, eps=1e-2)
        scaler = torch.amp.GradScaler(tight["device"], init_scale=2.0**26, backoff_factor=2.0**-8)
        scales = []
        for step in range(4):
            with torch.autocast(tight["device"], torch.float16):
                loss = language_loss(model, step)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scales.append(scaler.get_scale())
        assert 2.0**26 > scales[-2] == scales[-1], "early steps should overflow, and late ones not"
        return scales

    assert_trains_alike(*pair(llama(), tight), run=run)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_policy_and_a_reference_in_one_process(tight, mode):
    plain, offloaded = pair(llama(), tight)
    references = dict(zip((plain, offloaded), pair(llama(), tight), strict=True))

    def loss(model, step):
        with mode():
            baseline = language_loss(references[model], step).item()
        return (language_loss(model, step) - baseline + 1).square()

    assert_trains_alike(plain, offloaded, loss=loss)


@pytest.mark.parametrize("when", ["blocks before", "blocks after", "whole"])
def test_compiled(tight, when):
    torch.compiler.reset()
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def compile_all(modules):
        for module in modules:
            module.compile(backend=counting)

    plain = llama(layers=4)
    offloaded = copy.deepcopy(plain)
    compile_all(offloaded.model.layers if when == "blocks before" else [])
    overspill.offload(offloaded, blocks=["LlamaDecoderLayer", "Embedding"], **tight)
    compile_all({"blocks after": offloaded.model.layers, "whole": [offloaded]}.get(when, []))
    assert_trains_alike(plain.to(tight["device"]), offloaded, steps=range(2))
    assert any(
        sum(node.target is torch.nn.functional.linear for node in g.graph.nodes) >= 7
        for g in graphs
    )


class TiedByHand(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = torch.nn.Embedding(50, 8), torch.nn.Linear(8, 8)

    def forward(self, tokens):
        logits = torch.nn.functional.linear(self.layer(self.table(tokens)), self.table.weight)
        return logits.square().mean() + self.layer.weight.square().sum()


@pytest.mark.parametrize("case", ["outside its module", "tiled", "chunked loss"])
def test_compiled_with_tensors_that_have_no_memory(tight, case):
    torch.compiler.reset()
    by_hand = case == "outside its module"
    model = TiedByHand() if by_hand else llama(layers=1, vocabulary=8000)
    room = "2MiB" if case == "tiled" else "32MiB"
    plain, offloaded = pair(model, tight | {"gpu": room, "ram": room})
    if case == "chunked loss":
        overspill.chunked_loss(offloaded)
    offloaded.compile(backend="aot_eager")
    tokens, results = torch.arange(12, device=tight["device"]).view(2, 6), []
    for each in (plain, offloaded):
        loss = each(tokens) if by_hand else each(tokens, labels=tokens).loss
        loss.backward()
        results.append([loss, *(p.grad.clone() for p in each.parameters())])
    torch.testing.assert_close(*results)


def test_forked_loader_workers(tight):
    def run(model):
        optimizer = adamw_for(model)
        for _ in range(2):
            loader = torch.utils.data.DataLoader(
                range(3), num_workers=2, multiprocessing_context="fork"
            )
            history = [train(model, optimizer, steps=[int(step)]) for step in loader]
        return history

    assert_trains_alike(*pair(llama(), tight), run=run)


def test_a_plain_accelerate_loop(tight):
    def run(model):
        accelerator = accelerate.Accelerator(
            cpu=tight["device"] == "cpu", gradient_accumulation_steps=2
        )
        optimizer = adamw_for(model)
        train(model, optimizer, steps=range(1))  # So that `prepare` has state to move.
        model, optimizer = accelerator.prepare(model, optimizer)
        norms = []
        for step in range(6):
            with accelerator.accumulate(model):
                accelerator.backward(language_loss(model, step))
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.05))
                optimizer.step()
                optimizer.zero_grad()
        return norms

    assert_trains_alike(*pair(llama(), tight), run=run)


@pytest.mark.parametrize("checkpointing", [None, "reentrant", "non-reentrant"])
def test_lora_never_writes_the_base(tight, tmp_path, checkpointing):
    llama(layers=12).save_pretrained(tmp_path / "base")
    # Room for the adapters' state, which takes whole pages, and for little of the base.
    tight["ram"] = "3.5MiB" if tight["device"] == "cuda" else "2.75MiB"
    load = transformers.AutoModelForCausalLM.from_pretrained
    models = []
    for base in (load(tmp_path / "base"), overspill.load(tmp_path / "base", **tight)):
        if checkpointing:
            base.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
        models.append(peft.get_peft_model(base, config).to(tight["device"]).train())
    assert_trains_alike(*models)
    models[1].save_pretrained(tmp_path / "adapter")
    report = overspill.report(models[1])
    assert report.placement_bytes["weights"]["disk"] > 2**20
    assert report.moved_bytes["disk_written"] == 0

    merged = peft.PeftModel.from_pretrained(
        load(tmp_path / "base"), tmp_path / "adapter"
    ).merge_and_unload()
    assert_same_weights(models[1].merge_and_unload(), merged)


def test_gradients_of_gradients(tight):
    device = tight["device"]

    def loss(model, step):
        inputs = torch.randn(4, 160, generator=seeded(step)).to(device).requires_grad_()
        (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        return slope.square().sum()

    assert_trains_alike(*pair(mlp(layers=6), tight), loss=loss)


@pytest.mark.usefixtures("fresh_accelerate")
@pytest.mark.parametrize("keep_fp32_wrapper", [True, False])
def test_a_copy_of_a_model_that_accelerate_wrapped_uses_its_own_weights(tight, keep_fp32_wrapper):
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=tight["device"] == "cpu")
    model = accelerator.prepare(overspill.offload(mlp(), **tight))
    model = accelerator.unwrap_model(model, keep_fp32_wrapper)
    zeroed = copy.deepcopy(model)
    for parameter in zeroed.parameters():
        torch.nn.init.zeros_(parameter)
    inputs = torch.ones(160, device=tight["device"])
    assert model(inputs).any()
    assert not zeroed(inputs).any()
