"""Whole programs through `jit`, `trace` and the backend: on a GPU, and else behind the double."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import no_gpu, seven_programs
from torch import nn
from torch.testing import assert_close

import ostinato
from ostinato.backend import compile_fx
from ostinato.cuda import executable
from ostinato.cuda.executable import CudaExecutable
from ostinato.diagnostics import EagerWarning, ReplayError
from ostinato.record.philox import Functional

pytestmark = pytest.mark.filterwarnings("error::ostinato.diagnostics.EagerWarning")

REAL = pytest.param("cuda", marks=pytest.mark.cuda)
DOUBLE = pytest.param("cpu", marks=no_gpu.needs_interpreter, id="double")
everywhere = pytest.mark.parametrize("device", [REAL, DOUBLE])
# The double's own tests cover these more cheaply.
mostly_on_a_gpu = pytest.mark.parametrize(
    "device", [REAL, pytest.param("cpu", marks=[*DOUBLE.marks, pytest.mark.slow], id="double")]
)


@pytest.fixture(autouse=True)
def programs(device, monkeypatch):
    """The CUDA programs that a test makes."""
    made, build = [], CudaExecutable.__init__

    def noting(self, *args):
        build(self, *args)
        made.append(self)

    monkeypatch.setattr(CudaExecutable, "__init__", noting)
    if device == "cpu":
        no_gpu.through_double(monkeypatch)
    return made


def assert_captured(programs):
    assert programs and all(each.captures and not each.refusal for each in programs)


def observed(fn, make, calls=6):
    torch.manual_seed(0)
    arguments = [make() for _ in range(calls)]
    return [fn(*args) for args in arguments], arguments


@mostly_on_a_gpu
@pytest.mark.parametrize("example", seven_programs.PROGRAMS)
def test_the_seven_programs(example, device, programs):
    fn, make, _ = example(device)
    jitted = ostinato.jit(fn)
    assert_close(observed(jitted, make), observed(fn, make))
    assert_captured(programs)
    assert jitted.stats.replays >= 3 and "split" not in jitted.explain()


def training(device, wrap, optimizer_type=torch.optim.Adam, dtype=None, calls=8):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout(0.25)).to(device)
    optimizer = optimizer_type(model.parameters(), lr=0.01, foreach=True)  # as on a GPU
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def step(x, y):
        optimizer.zero_grad()
        with torch.autocast(device, dtype, enabled=dtype is not None):
            loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    step, losses = wrap(step), []
    for _ in range(calls):
        losses.append(step(torch.randn(4, 4, device=device), torch.randint(4, (4,), device=device)))
        scheduler.step()
    return step, (losses, model.state_dict(), optimizer.state_dict()["state"])


@everywhere
def test_a_whole_step_with_a_stock_optimizer_and_scheduler(device, programs):
    step, found = training(device, ostinato.jit)
    assert_close(found, training(device, lambda step: step)[1])
    assert_captured(programs)
    assert step.stats.replays >= 3 and "staged through pinned memory" in step.explain()


@mostly_on_a_gpu
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW, torch.optim.RMSprop])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
def test_other_optimizers_and_autocast(optimizer, dtype, device, programs):
    found, expected = (
        training(device, f, optimizer, dtype)[1] for f in (ostinato.jit, lambda f: f)
    )
    assert_close(found, expected, **({"rtol": 2e-2, "atol": 4e-3} if dtype else {}))
    assert_captured(programs)


def differentiated(model, forward, device):
    """Every forward runs before any backward, so no activation may lie in a static buffer."""
    torch.manual_seed(1)
    outputs = [forward(torch.randn(4, 4, device=device)) for _ in range(5)]
    for output in outputs:
        output.square().sum().backward()
    return outputs, [p.grad for p in model.parameters()]


WRAPPERS = {
    "jit": lambda model, device: ostinato.jit(model),
    "trace": lambda model, device: ostinato.trace(
        model, (torch.randn(4, 4, device=device),), dynamic=False
    ),
    "backend": lambda model, device: torch.compile(model, backend=compile_fx),
}


@everywhere
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_forward_and_backward(wrapper, device, programs, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    ours = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(device)
    theirs = copy.deepcopy(ours)
    found = differentiated(ours, WRAPPERS[wrapper](ours, device), device)
    assert_close(found, differentiated(theirs, theirs, device))
    assert sum(bool(each.captures) for each in programs) >= 2
    assert not any(each.refusal for each in programs)


@mostly_on_a_gpu
def test_philox_gives_what_it_gives_on_the_cpu(device, programs):
    def fn(x):
        return F.dropout(x, 0.5) + torch.randn_like(x)

    jitted, state = ostinato.jit(fn, rng=ostinato.Philox(3)), ostinato.Philox(3)
    for _ in range(5):
        expected = state.run(Functional(fn), torch.ones(33))
        assert_close(jitted(torch.ones(33, device=device)).cpu(), expected)
    assert_captured(programs)


@mostly_on_a_gpu
def test_explain_names_each_split_and_a_bad_value_takes_the_other_branch(device):
    def fn(x):
        y = x.exp()
        if y.sum() > 3:
            return y.sort().values
        return -y

    jitted = ostinato.jit(fn)
    for value in (1.0, 1.0, 1.0, 1.0, -1.0):
        x = torch.full((3,), value, device=device)
        assert_close(jitted(x), fn(x))
    assert "split: the host reads from the GPU" in jitted.explain()
    assert "if y.sum() > 3:" in jitted.explain()


@mostly_on_a_gpu
@pytest.mark.parametrize("wrapper", ["jit", "trace"])
def test_sizes_that_change_get_a_capture_each(wrapper, device, programs, monkeypatch):
    def fn(x):
        return x.softmax(0) * x.shape[0]

    example = (torch.ones(4, device=device),)
    wrapped = ostinato.jit(fn) if wrapper == "jit" else ostinato.trace(fn, example)
    for size in (4, 5, 6, 7, 8) * 3:
        assert_close(wrapped(x := torch.randn(size, device=device)), fn(x))
    assert sum(bool(each.captures) for each in programs) >= 3
    assert "captured" in wrapped.explain()


@everywhere
@pytest.mark.parametrize("wrapper", ["jit", "trace"])
def test_a_first_replay_that_differs_falls_back_to_eager_with_a_warning(
    wrapper, device, monkeypatch
):
    def fn(x):
        return x + 2

    monkeypatch.setattr(executable, "interpret", lambda graph, inputs: [inputs[0] * 3])
    x = torch.full((3,), 5.0, device=device)
    with pytest.warns(EagerWarning, match="first replay as a CUDA graph differed"):
        wrapped = ostinato.jit(fn) if wrapper == "jit" else ostinato.trace(fn, (x,), dynamic=False)
        found = [wrapped(x) for _ in range(5)]
    assert_close(found, [x + 2] * 5)


@everywhere
def test_profile_says_that_it_is_for_the_cpu(device):
    jitted, x = ostinato.jit(lambda x: x + 2), torch.ones(3, device=device)
    for _ in range(4):
        jitted(x)
    with pytest.raises(ReplayError, match="CPU kernels only"):
        jitted.profile(x)


@pytest.mark.parametrize("device", [REAL])
def test_calls_on_other_streams_are_ordered_and_the_stream_is_restored(device):
    jitted = ostinato.jit(lambda x: (x @ x).sin())
    inputs = [torch.randn(256, 256, device=device) / 16 for _ in range(8)]
    torch.cuda.synchronize()
    found = []
    for x in inputs:
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            found.append(jitted(x))
            assert torch.cuda.current_stream() == stream
    torch.cuda.synchronize()
    assert_close(found, [(x @ x).sin() for x in inputs])
    assert jitted.stats.replays >= 5
