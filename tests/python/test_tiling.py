"""A Linear or Embedding larger than the compute budget runs in tiles."""

import io

import pytest
import torch
import transformers
from torch import nn

import overspill
from support import (
    adamw_for,
    assert_identical_weights,
    assert_trains_alike,
    llama,
    pair,
    seeded,
    train,
)

ROWS = 20_001  # 4.9 MiB with 64 columns.


@pytest.fixture
def budgets(tight):
    return tight | {"gpu": "2MiB", "ram": "2MiB"}


def wide_loss(model, step):
    tokens = torch.randint(ROWS, (2, 12), generator=seeded(step)).to(model.device)
    return model(input_ids=tokens, labels=tokens).loss


@pytest.mark.parametrize("tied", [True, False])
def test_a_vocabulary_larger_than_the_budget(budgets, tmp_path, tied):
    llama(tied=tied, layers=2, vocabulary=ROWS).save_pretrained(tmp_path / "model")
    load = transformers.AutoModelForCausalLM.from_pretrained
    plain = load(tmp_path / "model", attn_implementation="eager").to(budgets["device"])
    offloaded = overspill.load(tmp_path / "model", attn_implementation="eager", **budgets)
    assert overspill.report(offloaded).moved_bytes["disk_written"] == 0
    assert_trains_alike(plain, offloaded, loss=wide_loss, accumulate=2, steps=range(3))
    offloaded.save_pretrained(tmp_path / "out")
    assert_identical_weights(load(tmp_path / "out"), offloaded)


def test_nothing_the_size_of_the_weight_is_allocated(budgets):
    model = overspill.offload(llama(layers=1, vocabulary=ROWS), **budgets)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        train(model, loss=wide_loss, steps=range(1), accumulate=2)
    largest = max(
        max(e.self_cpu_memory_usage, e.self_device_memory_usage) for e in profile.events()
    )
    assert 2**20 <= largest < model.lm_head.weight.nbytes / 2


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(ROWS, 64, padding_idx=-2, scale_grad_by_freq=True)
        self.up, self.down = nn.Linear(64, ROWS), nn.Linear(ROWS, 64)

    def forward(self, ids):
        return self.down(self.up(self.table(ids)).tanh())


def layer_loss(model, step):
    ids = torch.tensor([[0, 0, step, 9000], [ROWS - 2, ROWS - 1, 4095, 4096]])
    return model(ids.to(model.up.bias.device)).float().square().mean()


def test_biases_padding_and_edits(budgets):
    def run(model):
        optimizer = adamw_for(model, eps=1e-3)
        train(model, optimizer, layer_loss, range(1), clip=1e9)
        model.table.weight.data[9000] = 0.5
        layer_loss(model, 1).backward()
        nn.utils.clip_grad_value_(model.parameters(), 1e-3)
        file = io.BytesIO()
        torch.save((model.state_dict(), optimizer.state_dict()), file)
        optimizer.step()
        for target, state in zip(
            (model, optimizer), torch.load(io.BytesIO(file.getvalue())), strict=True
        ):
            target.load_state_dict(state)
        return train(model, optimizer, layer_loss, range(2, 4), clip=1e9)[:, 0]

    assert_trains_alike(*pair(Wide(), budgets), run=run)


def test_autocast_and_autograd_grad(budgets):
    results = []
    for model in pair(Wide(), budgets):
        with torch.autocast(budgets["device"], torch.bfloat16):
            loss = layer_loss(model, 1)
        results.append(torch.autograd.grad(loss, list(model.parameters())))
    for expected, actual in zip(*results, strict=True):
        assert (actual - expected).norm() < 0.02 * expected.norm()


def test_a_hook_that_masks_rows_of_the_gradient(budgets):
    def mask(gradient):
        gradient = gradient.clone()
        gradient[:10] = 0
        return gradient

    gradients = []
    for model in pair(Wide(), budgets):
        model.table.weight.register_hook(mask)
        layer_loss(model, 1).backward()
        gradients.append(model.table.weight.grad)
    assert not gradients[1][:10].any()
    torch.testing.assert_close(*gradients)


def test_a_token_beyond_the_table_is_an_error(budgets):
    with pytest.raises(IndexError, match=r"table\.weight"):
        overspill.offload(Wide(), **budgets)(torch.tensor([ROWS], device=budgets["device"]))
