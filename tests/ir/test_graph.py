"""The tree map that the recorder and the passes share."""

import collections

import torch

from ostinato.ir.graph import substitute


def test_substitute_rebuilds_lists_tuples_dicts_and_slices():
    tree = [(1, "a"), {"k": slice(2, None, 3.0)}]
    assert substitute(tree, lambda n: -n, int) == [(-1, "a"), {"k": slice(-2, None, 3.0)}]


def test_substitute_takes_subclasses_of_containers_for_leaves():
    pair, size = collections.namedtuple("Pair", "a b")(1, 2), torch.Size([3])
    found = substitute([pair, size], lambda n: -n, int)
    assert found[0] is pair and found[1] is size
    assert substitute([pair], sum, type(pair)) == [3]


def test_substitute_goes_by_the_real_class():
    class Proxy:
        __class__ = int

    proxy = Proxy()
    assert substitute([proxy], str, int)[0] is proxy
