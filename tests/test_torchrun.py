"""An unedited DDP script under `torchrun`, in two gloo processes that talk over loopback."""

import json
import socket
import sys

import pytest
import torch
from support.processes import python

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not torch.distributed.is_available(),
    reason="it names Linux's loopback",
)

# Rank 1 meets new sizes, takes a branch that rank 0 does not, and has a loop of its own.
SCRIPT = """
import datetime
import torch, torch.distributed as dist, support.hasty
from torch import nn

class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.2))
        self.left, self.right = nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, x, goes_right):
        x = self.first(x).tanh()
        return (self.right if goes_right else self.left)(x).square().mean()

if not dist.is_initialized():
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
rank, first = dist.get_rank(), dist.group.WORLD._get_sequence_number_for_group()
torch.manual_seed(rank)
model = nn.parallel.DistributedDataParallel(Branching(), find_unused_parameters=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
totals = []
for step in range(80):
    x = torch.randn(5 + (rank and step in (4, 5, 6, 60)), 3)
    if rank and step > 30:
        for _ in range(3):
            x = (x * 1.5).sin() + x
    loss = model(x, bool(rank and step % 25 == 24))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    total = loss.detach().abs().sqrt() * 2
    dist.all_reduce(total)
    work = dist.all_reduce(total, async_op=True)
    work.wait()
    totals.append((total / 2 + 1).log().item())
collectives = dist.group.WORLD._get_sequence_number_for_group() - first
torch.save((model.module.state_dict(), totals, collectives), f"{__name__}{rank}.pt")
"""


def torchrun(folder, words):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} {words}"
    done = python(folder, "-m", "torch.distributed.run", *launch.split(), GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr
    return done


def test_ranks_gain_and_make_the_same_collectives_as_under_python(tmp_path):
    # A script's opening imports run as plain Python, so the same processes give eager's results.
    (tmp_path / "eager.py").write_text(SCRIPT)
    (tmp_path / "train.py").write_text(f"import eager{SCRIPT}dist.destroy_process_group()")
    done = torchrun(tmp_path, "-m ostinato run --auto --json train.py")
    reports = [json.loads(line) for line in done.stderr.splitlines() if line.startswith("{")]
    assert sorted(report["rank"] for report in reports) == [0, 1]
    for report in reports:
        ours, theirs = (
            torch.load(tmp_path / f"{n}{report['rank']}.pt") for n in ("__main__", "eager")
        )
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
        replayed = [each for each in report["regions"] if each["replays"] >= 20]
        assert "optimizer.step()" in [each["source"]["text"] for each in replayed]
        assert "Branching.forward" in [each["function"] for each in replayed]
