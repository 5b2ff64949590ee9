"""Shows one unedited script under `python` and under `ostinato run --auto`."""

import os

from benchmarks import whole

_SCRIPT, _ARGUMENTS = "langevin", ("--epochs", "8")


def main():
    script, runs = os.path.relpath(whole.SCRIPTS[_SCRIPT]), []
    for engine, command in whole.COMMANDS.items():
        print("$ python", *command, script, *_ARGUMENTS, flush=True)
        runs.append(run := whole.run(engine, script, *_ARGUMENTS))
        print(run.output + run.report)
    eager, replayed = runs
    whole.check(eager.output, replayed.output)
    print(
        f"The whole process took {eager.seconds:.1f} s, and {replayed.seconds:.1f} s under --auto "
        f"with an empty cache: {eager.seconds / replayed.seconds:.1f}x as fast."
    )


if __name__ == "__main__":
    main()
