"""Each operator of torch's own test database goes through a trace, its code and its file."""

import warnings

import pytest
import torch
from support.traces import assert_round_trip, from_code, reloaded
from torch.utils import _pytree as pytree

from ostinato import TraceError, TracingCheckError, trace


def through_a_trace(op, sample):
    flat, spec = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [at for at, leaf in enumerate(flat) if isinstance(leaf, torch.Tensor)]

    def program(*tensors):
        leaves = list(flat)
        for at, tensor in zip(places, tensors):
            leaves[at] = tensor
        first, args, kwargs = pytree.tree_unflatten(leaves, spec)
        return op(first, *args, **kwargs)

    inputs = tuple(flat[at].detach().clone() for at in places)
    made = trace(program, inputs, dynamic=False)
    assert_round_trip(made.graph)
    for runnable in (from_code(made), reloaded(made)):
        results = []
        for fn in (runnable, program):
            torch.manual_seed(42)
            results.append(fn(*(tensor.clone() for tensor in inputs)))
        if "empty" not in op.name:
            torch.testing.assert_close(*results, equal_nan=True, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_operators_are_traced_or_refused_and_never_wrong(monkeypatch):
    from torch.testing._internal import common_methods_invocations as database

    # The database seeds the generator inside each random call, which no trace repeats.
    monkeypatch.setattr(database, "wrapper_set_seed", lambda op, *a, **k: op(*a, **k))
    passed, refused, wrong = [], {}, {}
    for op in database.op_db:
        if torch.float32 not in op.supported_dtypes("cpu") or op.name.startswith("jiterator"):
            continue
        sample = next(iter(op.sample_inputs("cpu", torch.float32)), None)
        try:
            with warnings.catch_warnings(action="ignore"):
                through_a_trace(op, sample)
        except (TraceError, TracingCheckError) as error:
            refused[op.full_name] = " ".join(str(error).split())[:200]
        except Exception as error:
            wrong[op.full_name] = repr(error)[:200]
        else:
            passed.append(op.full_name)
    print(len(passed), *refused.items(), *wrong.items(), sep="\n")
    assert not wrong
    assert len(refused) <= 0.01 * len(passed), refused
