"""Finds hooks on a leaf's `AccumulateGrad` node, which torch gives Python no way to list."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from ostinato._torch.tensor_abi import WORD, layout, plainly, require, word_at

# Less than the size of either structure, and enough for the wider pointers of torch 2.11.
_META_WORDS, _NODE_WORDS = 12, 40


@dataclass(frozen=True, slots=True)
class Offsets:
    """Byte offsets in autograd's C++ structures, found by watching a real leaf."""

    #: In the tensor's autograd data, a weak pointer to the node. It keeps the node's memory.
    node: int
    #: In the node, its vectors of hooks. Each is a pointer to its start and one to its end.
    hooks: tuple[int, ...]


@functools.cache
def offsets() -> Offsets:
    with plainly():
        leaf = torch.zeros(1, device="cpu", requires_grad=True)
        meta = word_at(leaf._cdata + layout().autograd)
        before = _words(meta, _META_WORDS)
        node = torch.autograd.graph.get_gradient_edge(leaf).node
    pointers = _newly_set(before, _words(meta, _META_WORDS))
    require(bool(pointers), "autograd's nodes")
    address, hooks = word_at(meta + pointers[0]), []
    # Torch 2.11 has a `std::weak_ptr`, which keeps the node's memory only if its counts lie there.
    counts = word_at(meta + pointers[-1])
    require(0 <= address - counts <= 2 * WORD, "autograd's nodes")
    for register in (node.register_prehook, node.register_hook):
        before = _words(address, _NODE_WORDS)
        register(lambda *_: None)
        start, *_ = _newly_set(before, _words(address, _NODE_WORDS)) or [0]
        length = word_at(address + start + WORD) - word_at(address + start)
        require(length == WORD, "autograd's hooks")
        hooks.append(start)
    return Offsets(pointers[0], tuple(hooks))


def are_hooked(*leaves: Tensor) -> bool:
    """Return whether a hook was ever put on the latest node of one of these leaves."""
    found = offsets()
    for leaf in leaves:
        meta = word_at(leaf._cdata + layout().autograd)
        node = meta and word_at(meta + found.node)
        if node and any(word_at(node + at) != word_at(node + at + WORD) for at in found.hooks):
            return True
    return False


def renew(leaf: Tensor) -> None:
    """Give the leaf a new node if its latest is gone, so that the old hooks no longer count."""
    with plainly():
        torch.autograd.graph.get_gradient_edge(leaf)


def _words(address: int, count: int) -> list[int]:
    return [word_at(address + WORD * index) for index in range(count)]


def _newly_set(before: list[int], after: list[int]) -> list[int]:
    return [WORD * index for index, (old, new) in enumerate(zip(before, after)) if new and not old]
