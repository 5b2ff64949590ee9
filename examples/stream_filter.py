"""Filters audio a block at a time, and no block waits for the compiler.

A recursive filter is a loop over samples, which is slow eagerly and very fast replayed. But a block
that clips takes another branch, and the last block of a recording is short. Compiling for either in
mid-stream would be heard. So the filter is warmed up on the first, and sealed: the second is too
rare to be worth compiling, and runs eagerly.
"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

import ostinato

RATE, CHANNELS = 16_000, 2
#: The level that the output never exceeds.
CEILING = 1.0


def biquad(kind: str, hertz: float) -> tuple[float, ...]:
    """The coefficients b0, b1, b2, a1 and a2 of a "low"- or "high"-pass Butterworth section."""
    k = math.tan(math.pi * hertz / RATE)
    a0, a1, a2 = k * k + math.sqrt(2) * k + 1, 2 * (k * k - 1), k * k - math.sqrt(2) * k + 1
    b = (k * k, 2 * k * k, k * k) if kind == "low" else (1, -2, 1)
    return tuple(each / a0 for each in (*b, a1, a2))


#: The band of a telephone.
SECTIONS = (biquad("high", 300), biquad("low", 3400))


def band_pass(block: Tensor, delays: Tensor) -> tuple[Tensor, Tensor]:
    """Filter a block of samples by channels. Return it, and the delays for the next block."""
    samples, after = block.unbind(), []
    for (b0, b1, b2, a1, a2), (first, second) in zip(SECTIONS, delays):
        filtered = []
        for x in samples:
            y = b0 * x + first
            first, second = b1 * x - a1 * y + second, b2 * x - a2 * y
            filtered.append(y)
        samples = filtered
        after.append(torch.stack([first, second]))
    return torch.stack(samples), torch.stack(after)


class Filter(nn.Module):
    """A band-pass filter, which remembers the last block, and a limiter."""

    def __init__(self) -> None:
        super().__init__()
        self.delays = nn.Buffer(torch.zeros(len(SECTIONS), 2, CHANNELS))

    def forward(self, block: Tensor) -> Tensor:
        block, delays = band_pass(block, self.delays)
        self.delays.copy_(delays)
        peak = block.abs().max()
        if peak > CEILING:
            block = block * (CEILING / peak)
        return block


def warm_up_examples(size: int) -> list[Tensor]:
    """A quiet block and one that clips."""
    tone = torch.arange(size * CHANNELS).view(size, CHANNELS).div(4).sin()
    return [0.1 * tone, 9 * tone]


def recordings(count: int, blocks: int, size: int) -> Iterator[list[Tensor]]:
    """Recordings of noise, in blocks. Each has one bang, and ends with a short block."""
    for _ in range(count):
        audio = 0.1 * torch.randn(blocks * size + int(torch.randint(1, size, ())), CHANNELS)
        bang = size * int(torch.randint(blocks // 2, blocks, ()))
        audio[bang : bang + size // 2] *= 50
        yield [block.clone() for block in audio.split(size)]


def play(
    process: Callable[[Tensor], Tensor], delays: Tensor, streams: Iterable[list[Tensor]]
) -> tuple[Tensor, list[float]]:
    """All the output, and the seconds that each block took."""
    output, seconds = [], []
    for blocks in streams:
        for block in blocks:
            began = time.perf_counter()
            output.append(process(block))
            seconds.append(time.perf_counter() - began)
        delays.zero_()  # The next recording starts from silence.
    return torch.cat(output), seconds


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="use a few short blocks")
    count, blocks, size = (2, 20, 4) if parser.parse_args(argv).small else (4, 250, 64)
    torch.manual_seed(0)

    fast = ostinato.jit(Filter())
    print(ostinato.warm_up(fast, warm_up_examples(size)))  # This leaves the delays at zero.
    ostinato.seal(fast)
    warm = fast.stats

    streams, eager = list(recordings(count, blocks, size)), Filter()
    expected, slow = play(eager, eager.delays, streams)
    output, quick = play(fast, fast.delays, streams)

    print(f"\nA block lasts {size / RATE * 1e6:,.0f} µs. Filtering it takes, in µs:")
    for name, seconds in (("eagerly", slow), ("sealed", quick)):
        median, worst = statistics.median(seconds) * 1e6, max(seconds) * 1e6
        print(f"  {name:8}median {median:7,.0f}   worst {worst:7,.0f}")
    stats, gap = fast.stats, (output - expected).abs().max().item()
    replays = stats.replays - warm.replays
    print(f"The outputs differ by at most {gap:.1e}.")
    print(f"{replays:,} blocks were replayed. These ran eagerly:")
    for reason, calls in stats.eager_calls_by_reason.items():
        print(f"  {calls}  {reason}")
    is_steady = (replays, stats.recordings) == (count * blocks, warm.recordings)
    return 0 if gap < 1e-4 and is_steady else 1


if __name__ == "__main__":
    sys.exit(main())
