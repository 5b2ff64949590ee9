"""Calls at mixed sizes from four threads. As a script, it prints the resident MB ten times."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

import ostinato
from ostinato import housekeeping
from ostinato.runtime.plans import arenas
from support.memory import comes_true, resident_bytes

KINDS = ("jit", "trace", "sealed jit", "sealed trace")
THREADS = 4


class Scorer(nn.Module):
    """It has a product, loops and an ATen call, and it may have a branch."""

    def __init__(self, branches):
        super().__init__()
        self.branches, self.table, self.layer = branches, nn.Embedding(50, 4), nn.Linear(4, 4)

    def forward(self, tokens):
        scores = self.layer(self.table(tokens)).tanh().mean(1).sort(1).values
        return -scores if self.branches and tokens[0, 0] == 0 else scores


class Service:
    """A sealed one misses at sizes of 1, and under `jit` also at a branch that it has not seen."""

    def __init__(self, kind, most_rows, most_columns, burst_rows=0):
        torch.manual_seed(0)
        self.model = Scorer(branches=kind == "sealed jit").requires_grad_(False)
        examples = [torch.randint(1, 50, sizes) for sizes in ((2, 3), (4, 7), (5, 9))]
        is_trace, self.is_sealed = "trace" in kind, "sealed" in kind
        self.f = (
            ostinato.trace(self.model, (examples[1],)) if is_trace else ostinato.jit(self.model)
        )
        assert not ostinato.warm_up(self.f, examples).eager
        if self.is_sealed:
            ostinato.seal(self.f)
        self.most, self.burst_rows = (most_rows, most_columns), burst_rows
        self.tokens = torch.randint(50, (max(most_rows, burst_rows) + 50, most_columns))
        self.chance = random.Random(0)

    def serve(self, calls):
        """Make the calls on new threads, and compare one in a hundred with eager's."""
        seeds = [self.chance.random() for _ in range(THREADS)]
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(self._serve, seeds, [calls // THREADS] * THREADS))

    def _serve(self, seed, calls):
        chance, least = random.Random(seed), 1 if self.is_sealed else 2
        for call in range(calls):
            rows, columns = (least + int(chance.random() ** 2 * most * 0.9) for most in self.most)
            if self.burst_rows and call % 10_000 == 5000:
                rows, columns = self.burst_rows, self.most[1]
            first = call % 50
            tokens = self.tokens[first : first + rows, :columns].contiguous()
            found = self.f(tokens)
            if call % 100 == 0:
                torch.testing.assert_close(found, self.model(tokens))


if __name__ == "__main__":
    service = Service(sys.argv[1], most_rows=40, most_columns=40, burst_rows=60_000)
    for _ in range(10):
        service.serve(int(sys.argv[2]) // 10)
        assert comes_true(lambda: arenas.shared_bytes() < 16 << 20)
        housekeeping.finish()
        print(resident_bytes() / 1e6, flush=True)
    print(service.f.stats, file=sys.stderr)
