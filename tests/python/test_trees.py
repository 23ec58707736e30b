"""Our walks over nested arguments, against PyTorch's."""

import collections

import pytest
import torch
from torch.utils import _pytree

from overspill._torch import private

Pair = collections.namedtuple("Pair", "first second")
ONE = torch.ones(1)


@pytest.mark.parametrize(
    "tree",
    [
        None,
        ONE,
        ((), [], {}),
        ((ONE, [2, None, "text"]), {"b": ONE, "a": (torch.float32, slice(3))}),
        [Pair(ONE, [ONE]), collections.OrderedDict(x=(ONE,)), torch.Size([2, 3]), {ONE}],
    ],
)
def test_they_agree(tree):
    ours, theirs = (each.tree_map_only(torch.Tensor, id, tree) for each in (private, _pytree))
    assert repr(ours) == repr(theirs)
    assert list(map(id, private.tree_leaves(tree))) == list(map(id, _pytree.tree_leaves(tree)))
