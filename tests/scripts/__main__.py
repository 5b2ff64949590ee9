"""`python -m scripts COUNT`, with `tests` on the path. Exits with 1 if any script differs."""

import argparse
import collections
import faulthandler
import gc
import sys
import traceback

import torch

from scripts.checking import check_outlined, check_replayed, way_for
from scripts.writer import write


def main():
    parser = argparse.ArgumentParser("scripts", description=sys.modules["scripts"].__doc__)
    parser.add_argument("count", type=int, help="how many scripts to run")
    parser.add_argument("--seed", type=int, default=0, help="that of the first")
    parser.add_argument(
        "--every", type=int, default=20, help="one in so many is compiled; the rest are outlined"
    )
    options = parser.parse_args()
    faulthandler.enable()
    torch.set_num_threads(1)
    gc.freeze()
    outcomes, runs = collections.Counter(), collections.Counter()
    for seed in range(options.seed, options.seed + options.count):
        script, is_compiled = write(seed), seed % options.every == 0
        kind = "replayed" if is_compiled else "ran as plain calls"
        try:
            count = check_replayed(script) if is_compiled else check_outlined(script, way_for(seed))
        except Exception:
            outcomes["DIFFER"] += 1
            print(f"seed {seed}", traceback.format_exc(limit=-3), flush=True)
        else:
            outcomes[f"agree, and {'some' if count else 'no'} regions {kind}"] += 1
            runs[kind] += count
        if outcomes.total() % 1000 == 0:
            print(f"{outcomes.total()} scripts: {dict(outcomes)}", flush=True)
    for outcome, count in outcomes.most_common():
        print(f"{count:7}  {outcome}")
    print(", and ".join(f"regions {kind} {count} times" for kind, count in runs.items()))
    return int(bool(outcomes["DIFFER"]))


if __name__ == "__main__":
    sys.exit(main())
