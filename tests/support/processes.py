"""Runs Python in another process, which can import ostinato and `support` as the tests do."""

import os
import pathlib
import subprocess
import sys

import ostinato

_FOLDERS = (pathlib.Path(ostinato.__file__).parents[1], pathlib.Path(__file__).parents[1])


def environment(**variables):
    path = os.pathsep.join([*map(str, _FOLDERS), *filter(None, [os.environ.get("PYTHONPATH")])])
    return {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **variables}


def python(folder, *words, **variables):
    options = {"capture_output": True, "encoding": "utf-8", "timeout": 300}
    return subprocess.run(
        [sys.executable, *words], cwd=folder, env=environment(**variables), **options
    )
