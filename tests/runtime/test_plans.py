"""The runner, on plans that are written by hand around one small kernel."""

import functools
import gc
import os
import sys
import threading
import weakref

import pytest
import torch
from support.memory import allocated_bytes, needs_glibc

from ostinato.cpu import linker
from ostinato.cpu.builder import f32, i32, i64, pointer, ptr
from ostinato.cpu.kernels import Launch
from ostinato.ir.graph import Node, Type
from ostinato.plan.steps import (
    Access,
    ArenaSlice,
    Call,
    Constant,
    Fresh,
    Input,
    Kernel,
    Loop,
    Op,
    Plan,
    Ref,
    Returned,
)
from ostinato.runtime import threads
from ostinato.runtime.plans import CpuExecutable, StepExit

aten = torch.ops.aten
ROW = Type.contiguous(torch.float32, [4])


@functools.cache
def code():
    def generate(module):
        """`double` takes an element a task, and fails on a negative one."""
        with module.function("double", i32, [pointer(pointer(f32)), i64, i64, ptr]) as b:
            operands, begin, end, scratch = b.args
            scratch = scratch.to(pointer(f32))
            with b.loop(begin, end) as i:
                scratch[0] = operands[0][i]
                with b.when(scratch[0] < 0):
                    b.ret(1)
                operands[1][i] = scratch[0] * 2
            b.ret(0)

    return linker.compile(None, generate)


def ref(buffer, type_=None, offset=0):
    return Ref(buffer, type_ or getattr(buffer, "type", ROW), offset)


def double(source, target):
    store = Op("store", torch.float32, (), Access(1, (1,)))
    return Loop(Kernel((4,), (store,)), (ref(source), ref(target)))


def call(op, args, *results, grad=False, **kwargs):
    return Call(Node(op, (), (), grad=grad), tuple(args), kwargs, results)


def build(inputs, steps, outputs, written=(), releases=None, undo=()):
    outputs = tuple(out if isinstance(out, Ref) else ref(out) for out in outputs)
    plan = Plan(tuple(inputs), tuple(steps), outputs, 128, written, releases or {}, undo)
    loops = [step for step in (*steps, *(loop for _, loop in undo)) if isinstance(step, Loop)]
    launches = {
        loop: Launch(code(), "double", loop.operands, loop.operands[0].type.numel, 4)
        for loop in loops
    }
    return CpuExecutable(plan, launches)


def through(op):
    """`2 * op(2 * x)`, with the operand of `op` in the arena."""
    x, middle, result, out = Input(0, ROW), ArenaSlice(64, 16), Returned(ROW), Fresh(ROW)
    steps = [double(x, middle), call(op, [ref(middle)], result), double(result, out)]
    return build([x], steps, [out], releases={2: [result]})


def row():
    return torch.arange(4.0)


def test_kernels_and_calls_pass_values_on():
    assert through(aten.sqrt.default)(row())[0].tolist() == (2 * (2 * row()).sqrt()).tolist()


def test_an_input_may_start_within_its_storage():
    (out,) = through(aten.abs.default)(torch.arange(6.0)[2:])
    assert out.tolist() == [8, 12, 16, 20]


@pytest.mark.parametrize("inference", [False, True])
def test_outputs_are_fresh_and_ordinary(inference):
    program = through(aten.abs.default)
    with torch.inference_mode(inference):
        (first,), (second,) = program(row()), program(row() + 1)
    assert (first.tolist(), second.tolist()) == ([0, 4, 8, 12], [4, 8, 12, 16])
    assert type(first) is torch.Tensor and first.is_inference() == inference
    assert first.untyped_storage().resizable()
    assert inference or first._version == 0
    alive = weakref.ref(first)
    del first
    assert alive() is None


@pytest.mark.parametrize(
    "wrong",
    [torch.ones(5), torch.ones(8)[::2], torch.ones(4).double(), torch.ones(4, device="meta"), 1.0],
)
def test_an_input_of_another_type_exits(wrong):
    with pytest.raises(StepExit, match="recorded type"):
        through(aten.abs.default)(wrong)


def test_an_input_whose_storage_was_freed_exits():
    x = row()
    x.untyped_storage().resize_(0)
    with pytest.raises(StepExit):
        through(aten.abs.default)(x)


def test_the_number_of_inputs_is_checked():
    with pytest.raises(TypeError, match="number of inputs"):
        through(aten.abs.default)()


@pytest.mark.parametrize("number", [-0.5, 2**62, True])
def test_numbers_are_boxed_for_calls_and_outputs(number):
    x, result = Input(0, Type.of(number)), Returned(Type.of(number))
    program = build([x], [call(lambda n: n, [ref(x)], result)], [x, result])
    assert [(type(n), n) for n in program(number)] == [(type(number), number)] * 2
    with pytest.raises(StepExit):
        program(2**70)


def test_lists_keywords_views_and_several_results():
    x, half = Input(0, ROW), Type.contiguous(torch.float32, [2])
    joined, values, indices = Returned(ROW), Returned(ROW), Returned(Type.of(torch.arange(4)))
    halves = [ref(x, half, 2), ref(Constant(torch.tensor([9.0, 7.0, 8.0])), half, 1)]
    steps = [
        call(aten.cat.default, [halves], joined),
        call(aten.sort.stable, [ref(joined)], values, indices, stable=True, descending=True),
    ]
    found = build([x], steps, [values, indices], releases={1: [joined]})(row())
    assert [t.tolist() for t in found] == [[8, 7, 3, 2], [3, 2, 1, 0]]


def test_outputs_share_memory_as_the_plan_says():
    x, out, tail = Input(0, ROW), Fresh(ROW), Type.contiguous(torch.float32, [3])
    given = row()
    program = build([x], [double(x, out)], [out, ref(out, tail, 1), out, ref(x, tail, 1)])
    whole, part, again, of_input = program(given)
    assert whole is not again and whole.data_ptr() == again.data_ptr() == part.data_ptr() - 4
    assert of_input.data_ptr() == given.data_ptr() + 4


def test_a_result_never_shares_memory_with_an_operand_or_another_result():
    x, middle, results = Input(0, ROW), ArenaSlice(0, 16), [Returned(ROW) for _ in range(4)]
    steps = [
        double(x, middle),
        call(aten.alias.default, [ref(middle)], results[0]),
        call(aten.alias.default, [ref(x)], results[1]),
        call(lambda t: [t + 1] * 2, [ref(x)], *results[2:]),
    ]
    program, given = build([x], steps, results), row()
    found = program(given)
    program(given + 1)
    assert found[0].tolist() == [0, 2, 4, 6]
    assert len({t.data_ptr() for t in (given, *found)}) == 5


def test_a_result_is_brought_to_the_recorded_strides():
    program = through(lambda t: t.repeat_interleave(2)[::2])
    assert program(row())[0].tolist() == [0, 4, 8, 12]


def test_an_operand_that_a_callable_keeps_is_not_overwritten():
    kept = []
    program = through(lambda t: kept.append(t) or t + 0)
    program(row()), program(row() + 1)
    assert kept[0].tolist() == [0, 2, 4, 6]


def test_other_devices_and_opaque_values_pass_through_calls():
    meta = torch.empty(4, device="meta", dtype=torch.bfloat16)
    x, y, middle = Input(0, ROW), Input(1, Type.of(meta)), ArenaSlice(0, 16)
    sparse, negated = Returned(Type.of(row().to_sparse())), Returned(Type.of(meta))
    steps = [
        double(x, middle),
        call(aten._to_sparse.default, [ref(middle)], sparse),
        call(aten.neg.default, [ref(y)], negated),
    ]
    found = build([x, y], steps, [sparse, negated])(row(), meta)
    assert found[0].to_dense().tolist() == [0, 2, 4, 6] and found[1].is_meta


@pytest.mark.parametrize("grad", [False, True])
def test_calls_run_below_autograd_and_autocast_in_their_own_grad_mode(grad):
    x, result, modes = Input(0, ROW), Returned(Type.of(torch.ones(1, 1))), []

    def square(t):
        modes.append(torch.is_grad_enabled())
        return t.view(1, 4) @ t.view(4, 1)

    program = build([x], [call(square, [ref(x)], result, grad=grad)], [result])
    given = row().requires_grad_()
    with torch.set_grad_enabled(not grad), torch.autocast("cpu"):
        (found,) = program(given)
        assert torch.is_grad_enabled() != grad and torch.is_autocast_enabled("cpu")
    assert modes == [grad] and found.dtype == torch.float32 and not found.requires_grad
    assert (given * 2).requires_grad


def raising(error):
    def op(_):
        raise error

    return op


@pytest.mark.parametrize(
    ("op", "step"),
    [
        (raising(ValueError), 1),
        (lambda t: t[:3], 1),
        (lambda t: (t, t), 1),
        (lambda t: None, 1),
        (aten.neg.default, 2),
    ],
)
def test_an_exit_names_its_step_and_leaks_nothing(op, step):
    program, given = through(op), row()
    with pytest.raises(StepExit) as caught:
        program(given)
    assert caught.value.step == program.last_exit.step == step
    del caught
    assert sys.getrefcount(given) == 2 and torch.is_grad_enabled()


def test_an_interrupt_propagates():
    with pytest.raises(KeyboardInterrupt):
        through(raising(KeyboardInterrupt))(row())


@pytest.mark.parametrize("own", [False, True])
def test_an_exit_puts_the_generator_back(own):
    generator = torch.Generator() if own else torch.default_generator
    x, drawn, out = Input(0, ROW), Returned(ROW), Fresh(ROW)
    draw = call(aten.rand.generator, [[4]], drawn, generator=generator if own else None)
    program = build([x], [draw, double(x, out)], [drawn])
    before = generator.get_state()
    with pytest.raises(StepExit):
        program(-row())
    assert torch.equal(generator.get_state(), before)
    (found,) = program(row())
    generator.set_state(before)
    assert torch.equal(found, torch.rand(4, generator=generator))


def test_an_exit_undoes_only_the_writes_before_it():
    x, y, z, out = Input(0, ROW), Input(1, ROW), Input(2, ROW), Fresh(ROW)
    steps = [double(y, out), double(x, x), double(z, out)]
    undo = ((1, double(Constant(torch.full([4], 50.0)), x)),)
    program = build([x, y, z], steps, [out], written=(x,), undo=undo)
    for inputs, expected in [((-row(), row()), [0, 1, 2, 3]), ((row(), -row()), [100] * 4)]:
        written = row()
        with pytest.raises(StepExit):
            program(written, *inputs)
        assert written.tolist() == expected


def test_a_write_leaves_a_lazy_copy_alone():
    x, original = Input(0, ROW), row()
    copy = torch._lazy_clone(original)
    build([x], [double(x, x)], [], written=(x,))(copy)
    assert (original.tolist(), copy.tolist()) == ([0, 1, 2, 3], [0, 2, 4, 6])


def test_a_result_is_released_after_its_last_use():
    x, first, second, made = Input(0, ROW), Returned(ROW), Returned(Type.of(True)), []

    def make(t):
        made.append(weakref.ref(result := t + 1))
        return result

    steps = [call(make, [ref(x)], first), call(lambda: made[0]() is None, [], second)]
    assert build([x], steps, [second], releases={0: [first]})(row()) == [True]


def test_a_nested_call_has_its_own_arena():
    x, middle, out, pending = Input(0, ROW), ArenaSlice(0, 16), Fresh(ROW), [row() + 100]
    nest = call(lambda: pending and program(pending.pop()), [])
    program = build([x], [double(x, middle), nest, double(middle, out)], [out])
    assert program(row())[0].tolist() == [0, 4, 8, 12] and not pending


def test_concurrent_calls_do_not_mix():
    program, wrong = through(aten.abs.default), []

    def work(n):
        given = row() + n
        wrong.extend(n for _ in range(300) if not torch.equal(program(given)[0], 4 * given))

    workers = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    [worker.start() for worker in workers]
    [worker.join() for worker in workers]
    assert not wrong


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_tasks_are_spread_over_threads_before_and_after_a_fork(two_threads):
    given = torch.arange(1001.0)
    x, out = Input(0, Type.of(given)), Fresh(Type.of(given))
    program = build([x], [double(x, out)], [out])
    assert torch.equal(program(given)[0], 2 * given)
    with pytest.raises(StepExit):
        program(999 - given)
    if (child := os.fork()) == 0:
        os._exit(program(given)[0].tolist() != list(range(0, 2002, 2)))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("resting", [False, True])
def test_threads_that_have_lost_time_are_given_a_rest(two_threads, monkeypatch, resting):
    until = 2**62 if resting else 0
    monkeypatch.setattr(threads, "ledger", type(threads.ledger)(2, -(10**12), until))
    given = torch.arange(1001.0)
    x, out = Input(0, Type.of(given)), Fresh(Type.of(given))
    assert torch.equal(build([x], [double(x, out)], [out])(given)[0], 2 * given)
    # Only a launch that was shared settles the debt, by starting a rest.
    assert threads.ledger[threads.BALANCE] == (-(10**12) if resting else 0)
    assert threads.ledger[threads.BACKOFF_UNTIL] > 0


def test_dropping_a_program_frees_what_it_holds_without_the_collector():
    def op(t):
        return t + 1

    program, alive = through(op), weakref.ref(op)
    program(row())
    gc.disable()
    try:
        del program, op
        assert alive() is None
    finally:
        gc.enable()


@needs_glibc
def test_memory_is_flat():
    x, result, out = Input(0, ROW), Returned(ROW), Fresh(ROW)
    steps = [call(aten.cat.default, [[ref(x, Type.of(row()[:2]), 1)] * 2], result), double(x, out)]
    program, given = build([x], steps, [out, result, x]), row()
    program(given)
    before = allocated_bytes()
    for _ in range(100_000):
        program(given)
    assert allocated_bytes() - before < 512 * 1024


def test_profile_gives_a_time_for_each_step():
    seconds = through(aten.abs.default).profile(row())
    assert len(seconds) == 3 and all(second >= 0 for second in seconds) and sum(seconds) > 0
