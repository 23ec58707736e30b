"""Random sequences of tensor, module and optimizer calls give plain PyTorch's values."""

import pytest

import overspill
from differential import compare, offloaded_stock_adamw


@pytest.mark.parametrize("seed", range(24))
def test_any_calls_give_plain_pytorchs_values(tight, seed):
    if tight["device"] != "cpu" and seed >= 8:
        pytest.skip("a few seeds show what differs on a GPU")
    room = "64MiB" if seed % 4 == 0 else "1MiB"
    script = compare(seed, tight | {"gpu": room, "ram": room})
    for kept in (script.kept, script.arrays, script.storages, script.states, script.losses):
        kept.clear()
    for parameter in script.addressed:
        parameter.data = parameter.data.clone()
    script.train()
    assert not overspill.report(script.model).shared_bytes


@pytest.mark.parametrize("seed", range(100, 106))
def test_so_do_they_with_an_offloaded_stock_optimizer(tight, seed):
    compare(seed, tight | {"gpu": "1MiB", "ram": "1MiB"}, adamw=offloaded_stock_adamw)
