"""The static-buffer runtime, on host tensors behind a double that freezes what a capture does."""

import pytest
import torch
from support import seven_programs
from support.capture import capture_with_inputs
from support.no_gpu import GPU, Double, needs_interpreter, on_cuda, program, recorded, to_host
from torch.testing import assert_close

from ostinato.cuda import tiles, triton_ops
from ostinato.cuda.cpp_warnings import warnings_from
from ostinato.cuda.trial import unspecified
from ostinato.ir.graph import leaves
from ostinato.ir.prims import Exit

aten = torch.ops.aten
pytestmark = needs_interpreter


def copies(tensors):
    return [x.detach().clone().requires_grad_(x.requires_grad) for x in tensors]


def assert_replays_as_eager(fn, make, host=(), driver=None, calls=4):
    """Each call has new arguments. Its outputs and its writes are compared after the last."""
    driver = driver or Double()
    run = program(recorded(fn, *make(), host=host), driver)
    found, expected = [], []
    for seed in range(calls):
        ours = make()
        theirs = copies(ours)
        driver.host.update(ours[index].untyped_storage().data_ptr() for index in host)
        for results, call, args in ((found, run, ours), (expected, fn, theirs)):
            torch.manual_seed(seed)
            results.append((list(leaves(call(*args))), args, torch.get_rng_state()))
    assert_close(found, expected)
    assert run.refusal is None and run.captures <= 2
    return run, driver


@pytest.mark.parametrize("example", seven_programs.PROGRAMS)
def test_the_seven_programs_match_eager(example):
    _, driver = assert_replays_as_eager(*example(GPU))
    assert driver.replays == 4


def test_the_double_freezes_addresses_numbers_and_host_tensors():
    scale, x, out = torch.tensor(2.0), [torch.ones(1)], torch.zeros(1)
    number = [1]
    replay = Double(host=[scale]).capture(lambda: out.copy_(x[0] * scale + number[0]), [])
    assert out == 0
    x[0].fill_(5)
    x[0], number[0] = torch.zeros(1), 0
    scale.fill_(0)
    replay()
    assert out == 11


def test_outputs_that_share_memory_do_so_with_each_other_and_the_callers_tensor():
    def fn(x):
        y = x + 1
        return y, y[1:], x[:2]

    run = program(recorded(fn, torch.ones(3)))
    for x in (torch.ones(3), torch.ones(3)):
        whole, tail, head = run(x)
        whole.zero_(), head.zero_()
        assert tail.tolist() == [0, 0] and x.tolist() == [0, 0, 1]


def test_a_weight_is_used_where_it_lies_until_it_moves():
    run = program(recorded(lambda w, x: w.add_(x) * 1, torch.ones(3), torch.ones(3)))
    weight = torch.zeros(3)
    for _ in range(3):
        run(weight, torch.ones(3))
    assert "used in place: input 0\ncopied to static buffers: input 1" in run.explain()
    old, weight = weight, weight.clone()
    run(weight, torch.ones(3))
    assert (old.tolist(), weight.tolist()) == ([3] * 3, [4] * 3)
    assert "copied back: input 0" in run.explain()


@pytest.mark.parametrize("other", [torch.ones(1, 2), torch.ones(2, 2).t(), torch.ones(2, 2).long()])
def test_an_argument_of_another_type_exits_rather_than_be_cast_into_the_buffer(other):
    run = program(recorded(torch.neg, torch.ones(2, 2)))
    run(torch.ones(2, 2)), run(torch.ones(2, 2))
    with pytest.raises(Exit, match="not of the recorded type"):
        run(other)


def test_arguments_with_gaps_or_repeats_keep_their_layout_and_their_gaps():
    def fn(x, y):
        return x.add_(y) * 1

    memory = [torch.zeros(6) for _ in range(3)]
    examples = [(each[::2], torch.ones(1).expand(3)) for each in memory]
    run = program(on_cuda(capture_with_inputs(fn, *examples[0])[0]))
    for args in examples[1:]:
        run(*args)
    assert [each.tolist() for each in memory] == [[1, 0] * 3] * 3


def test_host_work_splits_and_staging_give_eagers_values():
    def fn(x, count):
        y = x * count
        count += 1
        order = to_host(y).argsort()
        return y[order] * count, order

    _, driver = assert_replays_as_eager(fn, lambda: (torch.randn(3), torch.randn(())), host=[1])
    assert driver.replays == driver.uploads - 4 == 8  # two captures, and two warm-ups


def test_draws_are_eagers_and_warming_up_leaves_no_trace():
    def fn(x):
        return x.add_(torch.rand_like(x)) * torch.randn(3, device=GPU)

    assert_replays_as_eager(fn, lambda: (torch.randn(3),))


def test_a_given_generator_is_registered_with_the_graph():
    own, driver = torch.Generator(), Double()
    run = program(recorded(lambda: torch.rand(3, generator=own, device=GPU)), driver)
    own.manual_seed(1)
    found = run() + run()
    own.manual_seed(1)
    assert_close(found, [torch.rand(3, generator=own), torch.rand(3, generator=own)])
    assert [each._cdata for each in driver.registered] == [own._cdata]


def test_a_call_that_is_seen_to_wait_runs_between_two_captures():
    def fn(x):
        return (x + 1).sort()[0] + 1

    driver = Double(waiting=[aten.sort.default])
    run, _ = assert_replays_as_eager(fn, lambda: (torch.randn(3),), driver=driver)
    assert "split: aten.sort.default makes the host wait for the GPU" in run.explain()
    assert "return (x + 1).sort()" in run.explain() and driver.replays == 8


@pytest.mark.parametrize("replays_before", [0, 2])
@pytest.mark.parametrize("wrong", [{"index": 3}, {"sign": -1.0}])
def test_an_exit_changes_nothing(replays_before, wrong):
    def fn(total, count, index, sign):
        count += 1
        total.add_(torch.rand_like(total))
        picked = total[index]
        return picked * 2 if sign.sum() > 0 else picked

    def arguments(index=1, sign=1.0):
        return torch.tensor([index]), torch.tensor([sign])

    state = torch.zeros(3), torch.zeros(())
    run = program(recorded(fn, *state, *arguments(), host=[1]))
    for _ in range(replays_before):
        run(*state, *arguments())
    before = copies(state), torch.get_rng_state()
    with pytest.raises(Exit):
        run(*state, *arguments(**wrong))
    assert_close((state, torch.get_rng_state()), before, rtol=0, atol=0)
    run(*state, *arguments())
    assert state[1] == replays_before + 1 and run.refusal is None


def test_a_first_replay_that_differs_is_undone_and_refused(monkeypatch):
    monkeypatch.setitem(triton_ops._ANY, "add", "{0} - {1}")
    monkeypatch.setattr(tiles, "write", tiles.write.__wrapped__)
    x = torch.ones(3)
    run = program(recorded(lambda x: x.add_(2), x))
    for _ in range(2):
        with pytest.raises(Exit, match="differed"):
            run(x)
    assert x.tolist() == [1, 1, 1] and "differed" in run.refusal.reason


def test_a_result_that_is_all_rounding_does_not_count_as_different():
    def fn(x):
        return (x - x.mean(0)).sum(0)

    x = torch.randn(100, 7, generator=torch.Generator().manual_seed(0))
    (found,) = program(recorded(fn, x))(x)
    assert not torch.equal(found, fn(x)) and found.abs().max() < 1e-4


def test_blank_outputs_are_not_compared():
    def fn(x):
        attended = aten._scaled_dot_product_flash_attention_for_cpu(x, x, x)
        return *attended, torch.empty_like(x), torch.empty_like(x).zero_()

    assert unspecified(recorded(fn, torch.ones(1, 1, 2, 2))) == {1, 2}


def test_a_failed_capture_is_undone_and_refused():
    class Failing(Double):
        def capture(self, run, generators):
            raise RuntimeError("operation failed due to a previous error during capture")

    x = torch.ones(3)
    run = program(recorded(lambda x: x.add_(2), x), Failing())
    with pytest.raises(Exit):
        run(x)
    assert x.tolist() == [1, 1, 1] and "previous error during capture" in run.refusal.reason


def test_a_custom_operator_runs_at_each_call_on_operands_that_it_may_keep():
    kept = []
    with torch.library._scoped_library("cuda_test", "FRAGMENT") as library:
        library.define("keep(Tensor x) -> Tensor")
        library.impl("keep", lambda x: kept.append(x) or x * 2, "CPU")
        run = program(recorded(lambda x: torch.ops.cuda_test.keep(x + 1), torch.ones(3)))
        found = [run(torch.full((3,), n))[0][0] for n in (1.0, 2.0, 3.0, 4.0)]
    assert found == [4, 6, 8, 10] and [x[0] for x in kept[-2:]] == [4, 5]
    assert "custom operator" in run.explain()


def test_a_call_inside_a_call_exits_rather_than_share_the_buffers():
    class Nesting(Double):
        def upload(self, staged, packed):
            with pytest.raises(Exit, match="another call"):
                run(x, torch.tensor(5.0))
            super().upload(staged, packed)

    x = torch.ones(3)
    run = program(recorded(torch.add, x, torch.tensor(1.0), host=[1]), Nesting())
    assert run(x, torch.tensor(1.0))[0].tolist() == [2, 2, 2]


def test_the_driver_can_hear_a_warning_that_an_operator_gives_in_cpp():
    (heard,) = warnings_from(lambda: aten.std.correction(torch.ones(1)))
    assert "degrees of freedom" in heard
