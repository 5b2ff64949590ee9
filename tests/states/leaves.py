"""Changes each plain value inside a real model, one at a time, in two copies of it."""

import warnings

import torch
from same import assert_agree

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


def _change(root, path, change):
    """Return a function that undoes it."""
    for key in path[:-1]:
        root = _held(root)[key]
    held, old = _held(root), _held(root)[path[-1]]
    held[path[-1]] = change(old)
    return lambda: held.__setitem__(path[-1], old)


def check_leaves(build, every=1):
    """`build()` gives a function of nothing, and the objects that it uses.

    Return how many leaves were changed, and how many of those changes stopped a replay.
    """
    copies = []
    for wrap in (lambda fn: fn, ostinato.jit):
        torch.manual_seed(0)
        fn, roots = build()
        copies.append((wrap(fn), list(roots)))
    wrapper, roots = copies[1]

    def compare(after):
        seen = []
        for fn, _ in copies:
            torch.manual_seed(1)
            try:
                seen.append(fn())
            except Exception as error:
                seen.append(type(error).__name__)
        try:
            assert_agree(*seen)
        except AssertionError as error:
            raise AssertionError(f"after {after}") from error

    with warnings.catch_warnings(action="ignore"):
        for _ in range(9):
            compare("no change")
        assert wrapper.stats.replays, wrapper.explain()
        stop_recording(wrapper)
        paths, noticed = list(leaves(roots))[::every], 0
        for path in paths:
            replays = wrapper.stats.replays
            undo = [_change(own, path, lambda old: _CHANGES[type(old)](old)) for _, own in copies]
            compare(path)
            noticed += wrapper.stats.replays == replays
            for action in undo:
                action()
        replays = wrapper.stats.replays
        compare("undoing every change")
        assert wrapper.stats.replays > replays, wrapper.explain()
    return len(paths), noticed
