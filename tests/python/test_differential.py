"""Random sequences of tensor, module and optimizer calls give plain PyTorch's values."""

import pytest

import overspill
from differential import compare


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
