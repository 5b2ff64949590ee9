import pytest
import torch
from support.traces import traced

import ostinato
from ostinato import trace
from ostinato.passes import optimise

FACTORIES = {
    "rand": lambda x, **options: torch.rand(3, **options),
    "randn": lambda x, **options: torch.randn(3, **options),
    "randperm": lambda x, **options: torch.randperm(3, **options),
    "empty": lambda x, **options: torch.empty(3, **options),
    "zeros": lambda x, **options: torch.zeros(3, **options),
    "ones": lambda x, **options: torch.ones(3, **options),
    "eye": lambda x, **options: torch.eye(3, **options),
    "arange": lambda x, **options: torch.arange(3, **options),
    "tensor": lambda x, **options: torch.tensor([1.0], **options),
    **{
        name: getattr(torch, name)
        for name in ("empty_like", "zeros_like", "ones_like", "rand_like", "randn_like")
    },
}


@pytest.mark.parametrize("name", FACTORIES)
def test_pinned_factories_do_what_eager_does(name):
    def program(x):
        return FACTORIES[name](x, pin_memory=True)

    x = torch.randn(3)
    try:
        expected = program(x).is_pinned()
    except RuntimeError as error:
        with pytest.raises(RuntimeError) as caught:
            trace(program, x)
        assert str(caught.value) == str(error)
    else:
        made = traced(program, x)
        assert "pin_memory=True" in str(made.graph)
        assert made(x).is_pinned() == expected


@pytest.mark.parametrize("name", sorted(FACTORIES.keys() - {"tensor"}))
def test_a_pinned_factory_stays_a_call_of_the_allocator(name):
    """No accelerator is needed to see that the compiler neither fuses it nor drops the option."""
    made = traced(lambda x: FACTORIES[name](x, pin_memory=False), torch.randn(3), dynamic=False)
    graph = ostinato.Graph.parse(str(made.graph).replace("pin_memory=False", "pin_memory=True"))
    (node,) = optimise(graph).nodes
    assert node.kwargs["pin_memory"] is True


def test_a_pinned_literal_is_made_in_pinned_memory(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: True)
    options = {"dynamic": False, "check_trace": False}
    made = traced(lambda x: torch.tensor([1.0, 2.0]), torch.ones(1), **options)
    constant, allocation, fill = made.graph.nodes
    assert allocation.kwargs["pin_memory"] is True
    assert fill.args == (allocation.result, constant.result)
