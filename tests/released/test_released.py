"""The pickles and archives that earlier releases wrote still load, and still agree with eager."""

import dataclasses
import io
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import ostinato
from ostinato import TraceError, TraceInputError
from released import write
from released.write import OFFSET, SEED, numbers

RELEASES = sorted({file.parent for file in Path(__file__).parent.glob("*/*.ost")})
# Enough calls for the last to be a replay.
CALLS = 5

pytestmark = pytest.mark.filterwarnings("error::ostinato.EagerWarning")


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def unpickle(release):
    return lambda name: pickle.loads((release / f"{name}.pickle").read_bytes())


@pytest.fixture
def load(release):
    return lambda name, **options: ostinato.load(release / f"{name}.ost", **options)


def seeded(fn, *args):
    """The result from a fixed state of torch's generator, and the state afterwards."""
    torch.manual_seed(3)
    return fn(*args), torch.get_rng_state()


def gradients(module, result):
    names, parameters = zip(*module.named_parameters())
    loss = (result * numbers(*result.shape)).sum()
    return dict(zip(names, torch.autograd.grad(loss, parameters)))


def assert_whole(thing):
    """A dataclass from a pickle has each field that the class has today."""
    assert dataclasses.replace(thing) == thing


def test_the_first_release_is_among_them():
    assert "af81078" in [folder.name for folder in RELEASES]


def test_a_function(unpickle):
    function, x = unpickle("function"), numbers(3, 4)
    for _ in range(CALLS):
        assert_close(function(x, 1), F.softmin(x, 1))
    assert function.stats.replays


def test_a_module_keeps_its_options(unpickle):
    module, x = unpickle("module"), numbers(3, 4)
    assert_close(seeded(module, x), seeded(ostinato.jit(write.layers(), rng="philox"), x))
    module.eval()
    for _ in range(CALLS):
        assert_close(module(x), write.layers().eval()(x))
    assert module.stats.replays
    module.register_forward_hook(lambda *_: print("only eager can print"))
    with pytest.raises(ostinato.ReplayError):
        for _ in range(CALLS):
            module(x)


def test_a_module_goes_on_with_its_philox(unpickle):
    module, x = unpickle("module_with_philox"), numbers(3, 4)
    twin = ostinato.jit(write.layers(), rng=ostinato.Philox(SEED, OFFSET))
    for _ in range(CALLS):
        assert_close(module(x), twin(x))
    assert module.stats.replays
    assert_close(module.eval()(x), write.layers().eval()(x))


def test_a_philox(unpickle):
    rng = unpickle("philox")
    assert type(rng) is ostinato.Philox and (rng.seed, rng.offset) == (SEED, OFFSET)
    ostinato.jit(torch.rand, rng=rng)(8)
    assert rng.offset == OFFSET + 8


def test_stats(unpickle):
    stats = unpickle("stats")
    assert_whole(stats)
    assert type(stats) is type(ostinato.jit(write.product).stats)
    assert stats.replays + stats.recordings + stats.eager_calls == 10 and stats.compiles == 1


def test_results_of_a_loaded_trace(unpickle):
    expected = write.structured(write.batch(4), 0.5, how="mean")[0]
    record = unpickle("record")
    assert_close([record.total, record["total"], record[0]], [expected.total] * 3)
    for fields in (record.extremes, unpickle("fields")):
        assert_close(tuple(fields), tuple(expected.extremes))
        assert fields.low is fields[0] and fields.high is fields[1]


def test_a_submodule_of_a_trace(unpickle):
    part, expected = unpickle("part"), write.filled(write.Codec()).down
    assert_close(part.state_dict(), expected.state_dict())
    assert_close(part[0].weight, expected[0].weight)
    assert part[0].weight.requires_grad and part.training and not part.eval()[0].training
    with pytest.raises(TraceError, match="cannot be called"):
        part(numbers(3, 4))


def test_a_report(unpickle):
    report, problem = unpickle("report"), unpickle("problem")
    assert_whole(report)
    assert_whole(problem)
    assert not report.ok and report.name == "unrolled" and report.problems[0] == problem
    assert "invalid" in [each.kind for each in report.problems]
    assert problem.message.splitlines()[0] in str(report)


def test_a_profile(unpickle):
    profile, row, source = map(unpickle, ("profile", "row", "source"))
    for thing in (profile, row, source):
        assert_whole(thing)
    assert profile.rows == (row,) and row.sources == (source,)
    assert (row.calls, profile.flops, profile.bytes) == (1, 2 * 3 * 4 * 5, 4 * (12 + 20 + 15))
    assert profile.seconds == row.seconds > 0
    assert source.file == "write.py" and f"write.py:{source.line}" in profile.table()


def test_arithmetic_on_sizes(load):
    loaded = load("arithmetic")
    for rows, columns, others in ((7, 3, 2), (12, 11, 5), (9, 2, 3)):
        inputs = numbers(rows, columns), numbers(others, columns)
        for _ in range(2):  # The first call of a loaded trace is checked operator by operator.
            assert_close(loaded(*inputs), write.arithmetic(*inputs))
    with pytest.raises(TraceInputError, match=r"write\.py"):
        loaded(numbers(3, 7), numbers(2, 7))


def test_checks_and_sizes_that_depend_on_values(load):
    loaded = load("by_value")
    for x in (numbers(3, 4), numbers(5, 6, phase=2)):
        assert_close(loaded(x), write.by_value(x))
    with pytest.raises(TraceInputError):
        loaded(numbers(3, 4) * 9)


def test_fixed_sizes_and_strides(load):
    loaded, ours, theirs = load("by_layout"), numbers(3, 4).t(), numbers(3, 4).t()
    for _ in range(2):
        assert_close((loaded(ours), ours), (write.by_layout(theirs), theirs))
    for other in (numbers(4, 3), numbers(5, 4).t()):
        with pytest.raises(TraceInputError):
            loaded(other)


@pytest.mark.parametrize(("name", "rng"), [("eager_draws", None), ("philox_seeded", "philox")])
def test_draws_that_follow_the_generator(load, name, rng):
    loaded = load(name)
    assert loaded.rng == rng
    for x in (numbers(3, 4), numbers(5, 7), numbers(5, 7)):
        # The first call of a wrapper runs the Python.
        eager = ostinato.jit(write.noisy, rng=rng) if rng else write.noisy
        assert_close(seeded(loaded, x), seeded(eager, x))


def test_draws_from_a_saved_philox(load):
    loaded, rng = load("philox_state"), ostinato.Philox(SEED, OFFSET)
    for x in (numbers(3, 4), numbers(5, 7), numbers(5, 7)):
        assert (loaded.rng.seed, loaded.rng.offset) == (rng.seed, rng.offset)
        assert_close(loaded(x), ostinato.jit(write.noisy, rng=rng)(x))


def test_a_recurrent_layer_and_attention(load):
    loaded, model = load("sequence"), write.filled(write.Sequence())
    for x in (numbers(2, 5, 3), numbers(4, 3, 3)):
        found, expected = loaded(x), model(x)
        assert_close(found, expected)
        assert_close(gradients(loaded, found), gradients(model, expected), rtol=1e-4, atol=1e-4)
        with torch.no_grad():
            assert_close(loaded(x), expected)


def test_methods_and_extra_files(load):
    extra = dict.fromkeys(write.EXTRA_FILES, "")
    loaded, model = load("methods", _extra_files=extra), write.filled(write.Codec())
    assert extra == write.EXTRA_FILES and loaded.original_name == "Codec"
    x = numbers(6, 4)
    assert_close(loaded.encode(x), model.encode(x))
    for found in (loaded(x), loaded.decode(loaded.encode(x))):
        assert_close(found, model(x))
        assert_close(gradients(loaded, found), gradients(model, model(x)))


def test_buffers_that_are_written(load):
    loaded, model = load("buffers"), write.normalised()
    for call in range(CALLS):
        x = numbers(5, 2, 6, 6, phase=call)
        found, expected = loaded(x), model(x)
        assert_close(found, expected)
        assert_close(gradients(loaded, found), gradients(model, expected), rtol=1e-4, atol=1e-4)
        assert_close(loaded.state_dict(), model.state_dict())


def test_a_trace_does_not_ignore_another_mode(load):
    loaded = load("buffers")
    with pytest.raises(TraceInputError, match="training"):
        loaded.eval()(numbers(3, 2, 4, 4))


def test_structured_arguments_and_results(load):
    loaded, batch = load("structured"), write.batch(6)
    summary, rest, constants = loaded(batch, 0.5, how="mean")
    expected = write.structured(batch, 0.5, how="mean")
    assert_close(summary.total, expected[0].total)
    assert_close((summary.extremes.low, summary.extremes.high), tuple(expected[0].extremes))
    assert type(rest) is list and type(rest[0]) is torch.Size
    assert_close(rest, expected[1])
    assert repr(constants) == repr(expected[2])
    for scale, how in ((0.25, "mean"), (0.5, "sum")):
        with pytest.raises(TraceInputError):
            loaded(batch, scale, how=how)


def test_each_archive_can_be_saved_again(release):
    for path in release.glob("*.ost"):
        loaded, file = ostinato.load(path), io.BytesIO()
        loaded.save(file)
        again = ostinato.load(io.BytesIO(file.getvalue()))
        assert again.graph == loaded.graph, path.name
        assert_close(again.state_dict(), loaded.state_dict())
