"""The dump of generated code is the same in every run."""

import subprocess
import sys
from pathlib import Path

TOOL = Path(__file__).parents[2] / "tools" / "dump_kernels.py"


def dump(*arguments):
    return subprocess.run([sys.executable, TOOL, *arguments], capture_output=True, text=True)


def test_two_dumps_of_a_case_are_equal(tmp_path):
    dumps = []
    for folder in (tmp_path / "first", tmp_path / "second"):
        finished = dump(folder, "autograd_fixed")
        assert finished.returncode == 0, finished.stderr
        dumps.append({file.name: file.read_text() for file in folder.glob("autograd_fixed/*")})
    first, second = dumps
    assert first == second
    assert "matmul" in first["graph_0.txt"] and "matmul" in first["plan_0.txt"]
    assert '@"routine.' in first["kernels.ll"] and "guards" in first["guards.txt"]
    assert '@"Py' in first["glue.ll"] and '@"Py' not in first["kernels.ll"]
    assert not any(".py:" in text for text in first.values())
