"""Data-parallel training in two gloo processes that talk over loopback."""

import contextlib
import datetime
import os
import pathlib
import socket
import subprocess
import sys
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import ostinato
from ostinato.diagnostics import EagerWarning

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not dist.is_available(),
    reason="it names Linux's loopback",
)

WORLD = 2
STEPS = 8
SCENARIOS = []


def on_both_ranks(scenario):
    SCENARIOS.append(scenario)
    return scenario


def unwrapped(fn):
    return fn


def collectives_so_far():
    return dist.group.WORLD._get_sequence_number_for_group()


def train(wrap, make_model, make_batch, **options):
    """The wrappers; and the weights, with the number of collectives that it took to get them."""
    torch.manual_seed(dist.get_rank())
    first, module = collectives_so_far(), wrap(make_model())
    model = DistributedDataParallel(module, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    update = wrap(optimizer.step)
    for step in range(STEPS):
        optimizer.zero_grad()
        model(make_batch(step)).square().mean().backward()
        update()
    return (module, update), (model.state_dict(), collectives_so_far() - first)


def assert_trains_as_eager(make_model, make_batch, **options):
    wrappers, found = train(ostinato.jit, make_model, make_batch, **options)
    assert_close(found, train(unwrapped, make_model, make_batch, **options)[1])
    weights = torch.cat([weight.detach().flatten() for weight in wrappers[0].parameters()])
    everyones = [torch.empty_like(weights) for _ in range(WORLD)]
    dist.all_gather(everyones, weights)
    assert torch.equal(*everyones)
    return wrappers


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(3, 1), nn.Linear(3, 1)

    def forward(self, x):
        return self.left(x) if x.sum() > 0 else self.right(x)


@on_both_ranks
def forward_backward_and_update_are_replayed():
    module, update = assert_trains_as_eager(network, lambda step: torch.randn(5, 3))
    assert min(module.stats.replays, update.stats.replays) >= STEPS - 4
    assert "Backward" in module.explain()


@on_both_ranks
def ranks_record_replay_and_miss_at_different_times():
    def batch(step):  # Rank 1 meets another size early, and takes the other branch late.
        odd = dist.get_rank() == 1
        return torch.rand(2 + (odd and step == 1), 3) * (-1 if odd and step == 6 else 1)

    options = {"find_unused_parameters": True, "gradient_as_bucket_view": True}
    module, _ = assert_trains_as_eager(Branching, batch, **options)
    replays = [None] * WORLD
    dist.all_gather_object(replays, module.stats.replays)
    assert replays[0] > replays[1] > 0


class SumsGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        dist.all_reduce(grad)
        return grad


@on_both_ranks
def a_collective_in_a_custom_backward_runs_once_a_step():
    class Summing(nn.Linear):
        def forward(self, x):
            return SumsGradients.apply(super().forward(x)).sum(0)

    def batch(step):
        return torch.randn(2, 3)[: 1 + (dist.get_rank() == 1 and step % 3 == 0)].mean(0)[None]

    assert_trains_as_eager(lambda: Summing(3, 2), batch)


def assert_runs_eagerly(fn, reason, line):
    jitted = ostinato.jit(fn)
    with pytest.warns(EagerWarning, match=reason) as caught:
        found = [jitted(torch.full((2, 3), float(step + dist.get_rank()))) for step in range(5)]
    assert line in str(caught[0].message) and jitted.stats.replays == 0
    return found


@on_both_ranks
def a_step_that_enters_ddp_runs_eagerly_and_says_why():
    model = DistributedDataParallel(nn.Linear(3, 1, bias=False))

    def step(x):
        model.zero_grad()
        model(x).sum().backward()
        return model.module.weight.grad[0, 0].item()

    def accumulate(x):
        with model.no_sync():
            return model(x)

    found = assert_runs_eagerly(step, "enters DistributedDataParallel", "model(x).sum()")
    assert found == [1, 3, 5, 7, 9]
    assert_runs_eagerly(accumulate, "enters DistributedDataParallel", "model.no_sync()")


@on_both_ranks
def a_collective_runs_eagerly_once_a_call_and_says_why():
    def total(x):
        dist.all_reduce(x)
        return x[0, 0].item()

    first = collectives_so_far()
    assert assert_runs_eagerly(total, "collective", "dist.all_reduce(x)") == [1, 3, 5, 7, 9]
    assert collectives_so_far() - first == 5


@on_both_ranks
def a_wait_for_a_collective_is_never_skipped():
    work = dist.all_reduce(torch.ones(1), async_op=True)

    def waiting(x):
        work.wait()
        return x + 1

    assert_runs_eagerly(waiting, "waits for one|a Work whose state", "test_distributed.py")


@on_both_ranks
def a_collective_inside_a_custom_operator_is_not_repeated_when_a_guard_misses():
    with torch.library._scoped_library("distributed_test", "FRAGMENT") as library:
        library.define("total(Tensor x) -> Tensor")
        library.impl("total", lambda x: dist.all_reduce(y := x.clone()) or y, "CPU")

        def fn(x, sign):
            y = torch.ops.distributed_test.total(x)
            return y if sign > 0 else -y

        jitted, first = ostinato.jit(fn), collectives_so_far()
        signs = [1.0] * 5 + [1.0 - 2 * dist.get_rank(), 1.0]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", EagerWarning)
            found = [jitted(torch.tensor(n + 1.0), torch.tensor(s)) for n, s in enumerate(signs)]
    assert found == [2 * (n + 1) * sign for n, sign in enumerate(signs)]
    assert collectives_so_far() - first == len(signs)


@on_both_ranks
def asking_for_the_rank_is_replayed():
    jitted = ostinato.jit(lambda x: x * dist.get_world_size() + dist.get_rank())
    assert [jitted(torch.tensor(1)).item() for _ in range(5)] == [2 + dist.get_rank()] * 5
    assert jitted.stats.replays


def work(rank, folder):
    """Each scenario has a group of its own, so that a failure in one leaves the next a chance."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    for scenario in SCENARIOS:
        store = dist.FileStore(str(folder / scenario.__name__), WORLD)
        timeout = datetime.timedelta(seconds=60)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=WORLD, timeout=timeout)
        try:
            scenario()
            dist.barrier()
            verdict = "passed"
        except BaseException:
            verdict = traceback.format_exc()
        (folder / f"{scenario.__name__}.{rank}").write_text(verdict)
        dist.destroy_process_group()


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    # No fork: in a build of torch for GPUs, a child of a process that ran a backward cannot.
    ranks = [subprocess.Popen([sys.executable, __file__, str(n), folder]) for n in range(WORLD)]
    for process in ranks:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(240)
        process.kill()
    return folder


@pytest.mark.parametrize("name", [scenario.__name__ for scenario in SCENARIOS])
def test_two_ranks(name, verdicts):
    found = [(verdicts / f"{name}.{rank}").read_text() for rank in range(WORLD)]
    assert found == ["passed"] * WORLD, "\n".join(found)


@pytest.mark.slow
def test_the_example_runs_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    example = pathlib.Path(__file__).parents[1] / "examples" / "ddp.py"
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    command = [sys.executable, *launch.split(), example, "--steps", "2"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert "x on 2 processes" in done.stdout and "replays=0" not in done.stdout, done.stderr


if __name__ == "__main__":
    work(int(sys.argv[1]), pathlib.Path(sys.argv[2]))
