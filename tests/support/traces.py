"""Makes traces for tests: each graph must read back from its text, and its code must run."""

import io
import random
import re
import warnings

import pytest
import torch

import ostinato
from ostinato.export.structure import describe, is_tensor
from ostinato.tracing.state import twin

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "trace"), reason="this release of torch has no TorchScript"
)
needs_symbolic_attention = pytest.mark.skipif(
    torch.__version__ < "2.12", reason="the attention of this release of torch fixes the length"
)


def traced(fn, *inputs, **options):
    """A trace that gave no warning."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", ostinato.TracerWarning)
        made = ostinato.trace(fn, inputs, **options)
    assert_round_trip(made.graph)
    return made


def assert_round_trip(graph):
    again = ostinato.Graph.parse(str(graph))
    assert again == graph
    assert str(again) == str(graph)


def from_code(trace):
    scope = {}
    exec(trace.code, scope)
    return lambda *args: scope["forward"](trace, *args)


def reloaded(trace, source=False, **options):
    buffer = io.BytesIO()
    trace.save(buffer, source=source)
    buffer.seek(0)
    return ostinato.load(buffer, **options)


def assert_same(ours, theirs, *inputs):
    """Results, changed arguments and the generator's state."""
    outcomes = []
    for fn in (ours, theirs):
        args = torch.utils._pytree.tree_map_only(torch.Tensor, twin, inputs)
        torch.manual_seed(0)
        result, tensors = fn(*args), []
        tree = describe((result, args), "", tensors, is_tensor)
        outcomes.append((tree, tensors, torch.get_rng_state()))
    assert outcomes[0][0] == outcomes[1][0]
    torch.testing.assert_close(outcomes[0][1:], outcomes[1][1:], equal_nan=True)


def line_of(fn, offset=1):
    return fn.__code__.co_firstlineno + offset


_ODDITIES = [
    *"[](){},:=%#'\"\\-*/ \n\0é",
    "0",
    "1",
    "-1",
    "7",
    "9" * 19,
    "nan",
    "None",
    "s9",
    "1e999",
]


def damaged(text, seed):
    """`text` with a few of its words or signs dropped, or changed for others."""
    rng, words = random.Random(seed), re.findall(r"[\w.%]+|.", text, re.DOTALL)
    for _ in range(rng.choice([1, 1, 2, 3])):
        at = rng.randrange(len(words))
        alike = [w for w in words if w[:1] == words[at][:1] or (w + words[at]).isdigit()]
        other = rng.choice(rng.choice([words, alike, alike, _ODDITIES]))
        words[at] = rng.choice(["", other, other, words[at] + other])
    return "".join(words)
