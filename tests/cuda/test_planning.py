"""Capture plans, from graphs whose devices say CUDA. Nothing here runs."""

import dataclasses

import pytest
import torch
from inline_snapshot import snapshot
from support import seven_programs
from support.no_gpu import CUDA, GPU, planned, recorded, to_host

from ostinato.cuda import printer
from ostinato.cuda.executable import plan_graph
from ostinato.cuda.split import Side
from ostinato.diagnostics import Unsupported
from ostinato.ir.graph import Value
from ostinato.ir.interpreter import interpret
from ostinato.plan.steps import Loop
from ostinato.record.philox import Functional


def text(fn, *tensors, host=(), resident=()):
    """With every input but the `resident` ones an argument; each line is shown by its code."""
    found = planned(fn, *tensors, host=host)
    plan = found.capture_plan(set(range(len(tensors))) - set(resident) - set(host))
    lines = printer.show(found, plan).splitlines()
    return [line.partition("  ")[2] if ".py:" in line else line for line in map(str.strip, lines)]


def of(program):
    fn, make, host = program(GPU)
    return text(fn, *make(), host=host)


def test_each_of_the_seven_programs_is_one_capture():
    assert {program.__name__: of(program) for program in seven_programs.PROGRAMS} == snapshot(
        {
            "backward": ["copied to static buffers: input 0, input 1", "captured: 1 Triton kernel"],
            "host_scalar": [
                "copied to static buffers: input 1",
                "staged through pinned memory: f32[]",
                "captured: 1 Triton kernel",
            ],
            "mutated_factory": ["copied to static buffers: input 0", "captured: 1 Triton kernel"],
            "mutated_literal": [
                "copied to static buffers: input 0",
                "on the host: 3 operations",
                "staged through pinned memory: i64[]",
                "captured: 1 Triton kernel",
            ],
            "mutated_argument": [
                "copied to static buffers: input 0, input 1",
                "captured: 1 Triton kernel",
                "copied back: input 1",
            ],
            "filled_with_empty_slice": [
                "copied to static buffers: input 0",
                "captured: 1 Triton kernel",
            ],
            "resized_clone": ["copied to static buffers: input 0", "captured: 1 Triton kernel"],
        }
    )


def test_reading_a_value_splits_the_graph_at_its_line():
    def fn(x):
        y = x.exp()
        if y.sum().item() > 0:
            y = y * 2
        return y

    assert text(fn, torch.ones(3)) == snapshot(
        [
            "copied to static buffers: input 0",
            "captured: 2 Triton kernels",
            "split: the host reads from the GPU",
            "if y.sum().item() > 0:",
            "on the host: 2 operations",
            "captured: 1 Triton kernel",
        ]
    )


def test_host_work_on_a_result_lies_between_two_captures():
    def fn(x):
        order = to_host(x * 2).argsort()
        return x[order] + 1

    assert text(fn, torch.randn(3)) == snapshot(
        [
            "copied to static buffers: input 0",
            "captured: 1 Triton kernel",
            "split: the host reads from the GPU",
            'return x.to("cpu", copy=True)',
            "on the host: 1 operation",
            "staged through pinned memory: i64[3]",
            "captured: 1 Triton kernel",
            "at the end: the host waits for the GPU's checks of indices and ranges",
            "return x[order] + 1",
        ]
    )


def test_host_work_that_needs_no_result_splits_nothing():
    def fn(x, count):
        y = x * count
        count += 1
        return y * count

    assert text(fn, torch.ones(3), torch.tensor(2.0), host=[1]) == snapshot(
        [
            "copied to static buffers: input 0",
            "on the host: 3 operations",
            "staged through pinned memory: f32[], f32[]",
            "captured: 1 Triton kernel",
        ]
    )


def test_sizes_that_follow_values_and_solvers_split_the_graph():
    def fn(x):
        kept = x[x > 0]
        return torch.linalg.inv_ex(kept.outer(kept) + 1)[0]

    assert [line for line in text(fn, torch.ones(3)) if "split" in line] == snapshot(
        [
            "split: aten.index.Tensor gives a size that depends on values",
            "split: aten.linalg_inv_ex.default belongs to a solver that works partly on the host",
        ]
    )


def test_a_host_scalar_is_not_rounded_to_half_precision():
    def divided(x, scale):
        return x / scale

    x, scale = torch.ones(3, dtype=torch.float16), torch.tensor(1e5)
    assert text(divided, x, scale, host=[1]) == snapshot(
        [
            "copied to static buffers: input 0",
            "split: aten.div.Tensor takes an operand from the host",
            "return x / scale",
        ]
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32, torch.uint8], ids=str)
def test_dtypes_that_only_the_cpu_has_kernels_for_stay_calls(dtype):
    def fn(x):
        x[0] = x[1] * x[2]
        return (x.t().contiguous().float() + 1).to(dtype)

    (plan,) = planned(fn, torch.ones(3, 4, dtype=dtype)).plans.values()
    (loop,) = [step for step in plan.steps if isinstance(step, Loop)]
    assert {op.dtype for op in loop.kernel.ops} == {torch.float32}


def test_weights_change_only_after_the_checks_so_they_need_no_saving():
    def fn(table, index):
        table.sub_(table[index].sum())

    assert text(fn, torch.ones(3), torch.tensor([0, 1]), resident=[0]) == snapshot(
        [
            "used in place: input 0",
            "copied to static buffers: input 1",
            "captured: 2 Triton kernels",
            "split: the host waits for the GPU's checks of indices and ranges",
            "table.sub_(table[index].sum())",
            "captured: 1 Triton kernel",
        ]
    )


def test_what_changes_before_a_possible_exit_is_saved():
    def fn(total, x):
        total.add_(torch.rand_like(x))
        return x + 1 if total.sum() > 0 else x

    plan = planned(fn, torch.ones(3), torch.ones(3)).capture_plan(copied=[1])
    assert (plan.in_place, plan.copied, plan.copied_back) == ((0,), (1,), ())
    assert (plan.saved, plan.saved_generators) == ((0,), (CUDA,))


def test_default_draws_stay_eagers_kernels_and_name_their_generator():
    own = torch.Generator()

    def fn(x):
        return torch.rand_like(x) + torch.empty_like(x).normal_(generator=own)

    (stage,) = planned(fn, torch.ones(3)).capture_plan().stages
    assert stage.generators[0] == CUDA and stage.generators[1]._cdata == own._cdata
    assert text(fn, torch.ones(3)) == snapshot(
        [
            "copied to static buffers: input 0",
            "captured: 2 Triton kernels, aten.rand_like.default, on_copies(aten.normal_.default)",
            "each replay advances the generator of cuda:0, a given generator",
        ]
    )


def test_philox_offsets_are_counted_on_the_host_and_staged():
    fn = Functional(lambda x: torch.rand_like(x) * torch.randn(2, 1, device=GPU))
    seed, offset = torch.tensor(1), torch.tensor(8)
    found = planned(fn, seed, offset, torch.ones(5), host=[0, 1])
    host, gpu = found.parts
    assert (host.side, gpu.side) == (Side.HOST, Side.GPU)
    values = dict(zip(found.graph.inputs, (seed, offset)))
    values.update(zip(host.graph.outputs, interpret(host.graph, [offset])))
    assert [values[source].item() for source in gpu.staged.values()] == [1, 8, 13]
    assert values[found.graph.outputs[-1]] == 16
    (stage,) = (stage for stage in found.capture_plan().stages if stage.segment)
    assert not stage.generators and "aten" not in printer.show(found, found.capture_plan())


def test_two_gpus_are_refused():
    graph = recorded(torch.neg, torch.ones(3))
    other = Value(dataclasses.replace(graph.inputs[0].type, device=torch.device("cuda", 1)))
    with pytest.raises(Unsupported, match="more than one GPU"):
        plan_graph(dataclasses.replace(graph, inputs=(*graph.inputs, other)))


def test_scatters_are_refused_when_algorithms_must_be_deterministic(monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    with pytest.raises(Unsupported, match="no fixed order"):
        planned(lambda x, at: x.index_add(0, at, x), torch.ones(2), torch.tensor([0, 0]))
