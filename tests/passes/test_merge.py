"""Work that an unrolled loop repeats, done once for all its steps."""

import pytest
import torch
from support.optimised import assert_as_eager

from ostinato.ir import prims

STEPS = 5


def whole(*sizes, grad=False):
    return torch.randint(-2, 3, sizes).float().requires_grad_(grad)


def count(graph, op):
    return sum(node.op is op for node in graph.nodes)


@pytest.mark.parametrize("rows", [1, 6])
def test_a_weights_gradient_is_one_product_and_a_biass_one_sum(rows):
    def gradients(h, weight, bias):
        for _ in range(STEPS):
            h = torch.nn.functional.linear(h, weight, bias).clamp(-3, 3)
        return torch.autograd.grad(h.sum(), (weight, bias))

    operands = whole(rows, 7), whole(7, 7, grad=True), whole(7, grad=True)
    graph = assert_as_eager(gradients, *operands, native=True)
    assert count(graph, prims.matmul) == STEPS + (STEPS - 1) + 1
    assert count(graph, prims.total) <= 1


@pytest.mark.parametrize("dim", [0, 1])
def test_the_products_of_a_sequences_slices_are_one(dim):
    def project(sequence, weight):
        return [x @ weight for x in reversed(sequence.unbind(dim))]

    graph = assert_as_eager(project, whole(STEPS, 4, 6), whole(6, 9), exact=True)
    assert count(graph, prims.matmul) == 1


def test_products_that_are_stacked_are_one():
    def outputs(h, weight):
        return torch.stack([(h + step) @ weight for step in range(STEPS)])

    assert count(assert_as_eager(outputs, whole(4, 6), whole(6, 9)), prims.matmul) == 1


def test_a_product_with_another_use_is_kept():
    def sums(h, weight):
        terms = [(h + step) @ weight for step in range(STEPS)]
        return sum(terms[1:], terms[0]), terms[2]

    assert count(assert_as_eager(sums, whole(4, 6), whole(6, 9)), prims.matmul) == 2


def test_the_gradients_of_overlapping_slices_add_up_in_one_tensor():
    def gradient(x):
        return torch.autograd.grad(sum(x[at : at + 2].square().sum() for at in range(STEPS)), x)

    graph = assert_as_eager(gradient, whole(STEPS + 1, 3, grad=True), native=True)
    scatters = [node for node in graph.nodes if node.op is prims.scatter]
    assert [node.args[0] for node in scatters[1:]] == [node.result for node in scatters[:-1]]
