"""`python -m states COUNT`, with `tests` on the path. Exits with 1 if any program differs."""

import argparse
import collections
import re
import sys
import traceback

import torch

from states.checking import check
from states.writer import write


def main():
    parser = argparse.ArgumentParser("states", description=sys.modules["states"].__doc__)
    parser.add_argument("count", type=int, help="how many programs to run")
    parser.add_argument("--seed", type=int, default=0, help="that of the first")
    options = parser.parse_args()
    torch.set_num_threads(1)
    outcomes, changes = collections.Counter(), 0
    for seed in range(options.seed, options.seed + options.count):
        program = write(seed)
        try:
            verdict = check(program)
        except Exception:
            verdict = "DIFFERS"
            print(f"seed {seed}", traceback.format_exc(limit=-1), flush=True)
        outcomes[re.sub(r"\S*(root|args|p\d)\S*", "...", verdict)] += 1
        changes += len(program.changes) * (verdict == "replayed")
    for verdict, count in outcomes.most_common():
        print(f"{count:7}  {verdict}")
    print(f"{changes} changes were made to compiled programs")
    return int(bool(outcomes["DIFFERS"]))


if __name__ == "__main__":
    sys.exit(main())
