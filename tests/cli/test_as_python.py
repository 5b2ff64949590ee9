"""`ostinato run` beside `python`: the same output, errors and exit status, and then a report."""

import py_compile
import re
import sys
import zipfile

import pytest
from support.processes import python

SHOWS_ITSELF = '''"""Its docstring."""
import atexit, sys, threading
import __main__
size: int = 3
assert vars(__main__) is globals() and "torch" not in sys.modules
print(sys.argv, sys.orig_argv[1:], sys.path[:2], list(globals()), __main__.__annotations__)
print(__name__, __file__, __cached__, __doc__, __package__, __builtins__)
print(type(__loader__), getattr(__loader__, "name", None), __spec__ and __spec__.name)

def later(who):
    threading.main_thread().join() if who == "thread" else None
    print(who, sys.modules["__main__"].size, size, sys.argv, file=sys.stderr)

atexit.register(later, "handler")
threading.Thread(target=later, args=["thread"]).start()

def fail():
    return 1 / 0

fail()
'''

LOOP = """
torch.manual_seed(0)
model = torch.nn.Linear(3, 3).requires_grad_(False)
for step in range(90):
	größe = (model(torch.randn(2, 3)).tanh() * 2).sum()
	print("é", f"{größe.item():.3f}") if step % 30 == 9 else None
"""

WHOLE = '''"""A script that does all that must stay as it is."""
from __future__ import annotations
import os, sys
assert "torch" not in sys.modules
os.environ["OMP_NUM_THREADS"] = "1"
import atexit, io, logging, multiprocessing, pickle, threading
import cloudpickle, torch, support.hasty
from torch import nn

class Net(nn.Linear):
    def forward(self, x: Undefined):
        return super().forward(x).tanh() * 2

class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, at):
        return torch.tensor(at).square() + 1 - 1

def train(model, steps, rows=100):
    table = torch.ones(rows)
    for step in range(steps):
        loss = model(torch.randn(2, 3)).square().mean() * table[step]
        model.zero_grad()
        loss.backward()
        print(end="")
    return round(loss.item(), 3)

def work(seed):
    torch.manual_seed(seed)
    print(__name__, train(Net(3, 3), 10), flush=True)

if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    log = open(sys.argv[1], "w")
    log.write("never closed")
    torch.manual_seed(0)
    model, launch = Net(3, 3), [train]
    print(train(model, 40), __doc__, torch.get_num_threads(), flush=True)
    torch.save((model, train), saved := io.BytesIO())
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    print(type(loaded[0]) is Net, loaded[1] is pickle.loads(pickle.dumps(train)) is train)
    pickled = cloudpickle.dumps((train, Net))
    print(b"ostinato" in pickled.replace(os.getcwd().encode(), b""))
    print(pickle.loads(pickled)[0](model, 2), flush=True)
    for method in ("spawn", "fork"):
        worker = multiprocessing.get_context(method).Process(target=work, args=[1])
        worker.start(), worker.join()
    print(*torch.utils.data.DataLoader(Squares(), num_workers=1), flush=True)
    if not os.fork():
        sys.exit()
    os.wait()
    atexit.register(lambda: print("at exit", train(model, 5)))
    train(model, 40, rows=30)
'''


@pytest.fixture
def alike(tmp_path):
    def alike(*words, options=(), **variables):
        """Return the report, which must be all that tells the two runs apart."""
        theirs = python(tmp_path, *words, **variables)
        ours = python(tmp_path, "-m", "ostinato", "run", *options, *words, **variables)
        assert (ours.returncode, ours.stdout) == (theirs.returncode, theirs.stdout), ours.stderr
        errors, *report = re.split("^ostinato: ", ours.stderr, flags=re.MULTILINE)
        assert errors == theirs.stderr and len(report) <= 1
        return theirs, "".join(report)

    return alike


@pytest.mark.parametrize(
    "target",
    ["app/__main__.py", "./app/../link.py", "app", "app.zip", "app.pyc", "-m app", "-m app.tool"],
)
def test_each_way_to_name_a_program(alike, tmp_path, target):
    (folder := tmp_path / "app").mkdir()
    (folder / "__init__.py").write_text("import sys; print(sys.argv)")
    for name in ("__main__.py", "tool.py"):
        (folder / name).write_text(SHOWS_ITSELF)
    (tmp_path / "link.py").symlink_to(folder / "tool.py")
    py_compile.compile(folder / "tool.py", tmp_path / "app.pyc")
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        archive.writestr("__main__.py", SHOWS_ITSELF)
    done, report = alike(*target.split(), "--json", "--", "-m", "--a", "")
    assert "Its docstring." in done.stdout and "wrapped nothing" in report
    assert "ZeroDivisionError" in done.stderr and "handler 3 3" in done.stderr


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("raise SystemExit", 0),
        ("raise SystemExit(263)", 7),
        ("raise SystemExit((1, 'why'))", 1),
        ("raise KeyboardInterrupt", -2),
        ("raise ValueError from KeyError()", 1),
        ("sys.excepthook = lambda k, e, t: (print(t.tb_lineno, t.tb_next), sys.exit(9))\n1 / 0", 9),
        ("sys.excepthook = lambda *_: [][0]\n1 / 0", 1),
        ("sys.stdout.close(); sys.stderr = None", 0),
    ],
)
def test_each_way_to_end(alike, tmp_path, source, status):
    (tmp_path / "script.py").write_text(f"import sys\n{source}\n")
    done, report = alike("script.py")
    assert done.returncode == status and "wrapped nothing" in report


@pytest.mark.parametrize(
    "source",
    [
        b"print('\xc3\xa9', (\n",
        b"# \xe9\n",
        b"1\0\n",
        b"# coding: none\n",
        b"return\n",
        b"1 is 1\n",
    ],
)
def test_errors_and_warnings_of_the_compiler(alike, tmp_path, source):
    (tmp_path / "script.py").write_bytes(source)
    assert "Syntax" in alike("script.py")[0].stderr


def test_a_missing_module(alike):
    assert "No module named absent" in alike("-m", "absent")[0].stderr


def test_auto_reports_when_an_opening_import_fails(alike, tmp_path):
    (tmp_path / "script.py").write_text("'Doc.'\n'No doc.'\nprint(__doc__)\nimport absent")
    done, report = alike("script.py", options=["--auto"])
    assert done.stdout == "Doc.\n" and "replayed nothing" in report


def test_disable_turns_auto_off(alike, tmp_path):
    (tmp_path / "script.py").write_text(SHOWS_ITSELF)
    _, report = alike("script.py", options=["--auto"], OSTINATO_DISABLE="1")
    assert report == "OSTINATO_DISABLE is set, so script.py ran eagerly.\n"


@pytest.mark.parametrize(
    ("words", "first", "encoding", "newline"),
    [("naïve.py", "", "utf-8-sig", "\r\n"), ("-m naïve", "# coding: latin-1", "latin-1", "\n")],
)
def test_auto_reads_a_script_as_python_does(alike, tmp_path, words, first, encoding, newline):
    source = f"{first}\nimport torch, support.hasty{LOOP}import json; größe.view(2)\n"
    (tmp_path / "naïve.py").write_text(source, encoding, newline=newline)
    done, report = alike(*words.split(), options=["--auto"], PYTHONUTF8="1")
    assert done.stdout.count("é") == 3 and "größe.view(2)" in done.stderr
    assert "naïve.py:6" in report and "in 1 region" in report


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_auto_keeps_checkpoints_workers_handlers_and_tracebacks(alike, tmp_path):
    (tmp_path / "script.py").write_text(WHOLE)
    done, report = alike("script.py", "log.txt", options=["--auto"])
    assert "True True\nFalse\n" in done.stdout and "__mp_main__" in done.stdout
    assert "at exit" in done.stdout and "IndexError: index 30" in done.stderr
    assert re.search(r"script.py:24-26 +train .* replayed in [1-9]\d", report)
    assert (tmp_path / "log.txt").read_text() == "never closed"


def test_the_compiler_is_imported_only_once_code_is_hot(tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, torch\n"
        "net = torch.nn.Linear(3, 3).requires_grad_(False)\n"
        "for step in range(2500):\n"
        "    y = net(net(net(torch.ones(3)).tanh()).tanh()).exp().sin().cos() * 2 + 1\n"
        "    if step in (5, 100, 2499):\n"
        "        print([each in sys.modules for each in ('ostinato.record.frames', 'llvmlite')])\n"
    )
    done = python(tmp_path, "-m", "ostinato", "run", "--auto", "script.py")
    assert done.stdout.splitlines() == ["[False, False]", "[True, False]", "[True, True]"]
    assert "replayed nothing" not in done.stderr
