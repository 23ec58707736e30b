"""gpu="auto" on a card that PyTorch's per-process fraction makes small."""

import copy
import gc
import os

import pytest
import torch
from torch import nn

import overspill
from conftest import needs_gpu
from support import (
    adamw_for,
    assert_same_weights,
    assert_trains_alike,
    mlp,
    pair,
    regression_loss,
    seeded,
    train,
)

MIB = 2**20
WIDTH = 2048
pytestmark = needs_gpu


@pytest.fixture
def small_card():
    """Room for 1 GiB more than is in use. Other processes on the card would upset the sums."""
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 1024 * MIB
    yield lambda: torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    torch.cuda.set_per_process_memory_fraction(1.0)


def loss_on(rows):
    def loss(model, step):
        inputs = torch.randn(rows, WIDTH, generator=seeded(step)).cuda()
        return model(inputs).square().mean()

    return loss


def on_gpu(model):
    return sum(tiers["gpu"] for tiers in overspill.report(model).placement_bytes.values())


@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="needs the card alone: pass -n0")
def test_it_takes_what_activations_leave_and_gives_it_back_for_a_longer_batch(small_card):
    # 1.25 GiB of training state.
    plain = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(20)))
    model = copy.deepcopy(plain)
    sizes = 256, 3072, 256
    optimizer = adamw_for(plain.cuda())
    for rows in sizes:
        train(plain, optimizer, loss_on(rows), range(2))
    del optimizer
    plain.cpu()
    torch.cuda.empty_cache()

    small_card()
    free_before = torch.cuda.mem_get_info()[0]
    optimizer = adamw_for(overspill.offload(model, device="cuda"))
    held = []
    for rows in sizes:
        train(model, optimizer, loss_on(rows), range(2))
        held.append(on_gpu(model))
        assert free_before - torch.cuda.mem_get_info()[0] <= 1024 * MIB
    assert held[0] > 600 * MIB
    assert held[1] < held[0] - 400 * MIB
    assert_same_weights(model, plain, atol=1e-4)


@pytest.mark.filterwarnings("ignore:GPU memory ran out")
def test_the_step_after_running_out_of_gpu_memory_is_right():
    plain, model = pair(mlp(), {"device": "cuda"})

    def run(model):
        optimizer = adamw_for(model)
        train(model, optimizer, regression_loss, range(1))
        too_much = model[5].register_forward_hook(lambda *_: torch.empty(2**42, device="cuda"))
        with too_much, pytest.raises(torch.OutOfMemoryError):
            regression_loss(model, 1)
        return train(model, optimizer, regression_loss, range(1, 4))

    assert_trains_alike(plain, model, run)


def test_pytorchs_fraction_leaves_room_for_the_pool_while_that_lives(small_card):
    small_card()
    given = torch.cuda.get_per_process_memory_fraction()
    model = overspill.offload(mlp(WIDTH), device="cuda")
    loss_on(8)(model, 0).backward()
    taken = (given - torch.cuda.get_per_process_memory_fraction()) * torch.cuda.mem_get_info()[1]
    assert 32 * MIB < taken <= on_gpu(model)
    del model
    gc.collect()
    assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(given)
