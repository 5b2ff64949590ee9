"""Changes each plain value inside a real model, one at a time, in two copies of it."""

import warnings

import torch
from support.same import assert_agree

import ostinato
from states.checking import stop_recording

_CHANGES = {bool: lambda b: not b, int: lambda n: n + 1, float: lambda x: x * 1.5 + 0.25}


def leaves(thing, path=(), met=None):
    """Yield the path of each number and flag in the attributes, dicts and lists of `thing`."""
    met = set() if met is None else met
    if type(thing) in _CHANGES:
        yield path
    elif id(thing) not in met and not isinstance(thing, type | torch.Tensor | type(torch)):
        met.add(id(thing))
        held = _held(thing)
        for key in range(len(held)) if isinstance(held, list) else list(held):
            if isinstance(key, str | int):
                yield from leaves(held[key], (*path, key), met)


def _held(thing):
    return thing if isinstance(thing, list | dict) else getattr(thing, "__dict__", {})


def _change(root, path):
    """Change a leaf. Return a function that undoes it."""
    for key in path[:-1]:
        root = _held(root)[key]
    held, old = _held(root), _held(root)[path[-1]]
    held[path[-1]] = _CHANGES[type(old)](old)
    return lambda: held.__setitem__(path[-1], old)


class _Pair:
    """Two copies of a program. The second is wrapped, and has been compiled."""

    def __init__(self, build):
        self.copies = []
        for wrap in (lambda fn: fn, ostinato.jit):
            torch.manual_seed(0)
            fn, roots = build()
            self.copies.append((wrap(fn), list(roots)))
        self.wrapper, self.roots = self.copies[1]
        assert any(self.replays("no change") for _ in range(9)), self.wrapper.explain()
        stop_recording(self.wrapper)

    def replays(self, after):
        """Call both and compare them. Return whether the wrapped one was replayed."""
        seen, before = [], self.wrapper.stats.replays
        for fn, _ in self.copies:
            torch.manual_seed(1)
            try:
                seen.append(fn())
            except Exception as error:
                seen.append(type(error).__name__)
        try:
            assert_agree(*seen)
        except AssertionError as error:
            raise AssertionError(f"after {after}") from error
        return self.wrapper.stats.replays > before


def check_leaves(build, every=1):
    """`build()` gives a function of nothing, and the objects that it uses.

    Return how many leaves were changed, and how many of those changes stopped a replay.
    """
    with warnings.catch_warnings(action="ignore"):
        pair = _Pair(build)
        paths, noticed = list(leaves(pair.roots))[::every], 0
        for path in paths:
            undo = [_change(roots, path) for _, roots in pair.copies]
            noticed += not pair.replays(path)
            for action in undo:
                action()
            if not pair.replays(f"undoing {path}"):  # The change has left a trace.
                pair = _Pair(build)
    return len(paths), noticed
