"""`python -m programs COUNT`, with `tests` on the path. Exits with 1 if any program differs."""

import argparse
import collections
import faulthandler
import sys
import traceback

import pytest
import torch

from programs.resizing import check_at_other_sizes
from programs.search import for_programs
from programs.stages import check

_BATCH = 250


def main():
    parser = argparse.ArgumentParser("programs", description=sys.modules["programs"].__doc__)
    parser.add_argument("count", type=int, help="how many different programs to run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shrink", action="store_true", help="stop at a fault and minimise it")
    parser.add_argument("--sizes", action="store_true", help="run each at a dozen other sizes")
    options = parser.parse_args()
    judge = check_at_other_sizes if options.sizes else check
    faulthandler.enable()
    torch.set_num_threads(1)
    outcomes, seen = collections.Counter(), set()

    def run(program):
        if len(seen) == options.count or (program in seen and not options.shrink):
            return
        seen.add(program)
        try:
            outcomes[judge(program)] += 1
        except (Exception, pytest.fail.Exception):
            if options.shrink:
                seen.remove(program)
                raise
            outcomes["DIFFERS"] += 1
            print(program, traceback.format_exc(limit=-2), sep="\n", flush=True)

    seed = options.seed
    while len(seen) < options.count:
        for_programs(run, _BATCH, seed)
        print(f"{len(seen)} programs, up to seed {seed}: {outcomes['DIFFERS']} differ", flush=True)
        seed += 1
    for outcome, count in outcomes.most_common():
        print(f"{count:7}  {outcome}")
    return int(bool(outcomes["DIFFERS"]))


if __name__ == "__main__":
    sys.exit(main())
