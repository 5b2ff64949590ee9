"""`%%ostinato` in a real IPython kernel, beside the same cells without it."""

import re
import sys
from dataclasses import dataclass, field

import pytest
from support.processes import environment

jupyter_client = pytest.importorskip("jupyter_client")
pytest.importorskip("ipykernel")

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it talks through Unix sockets")

SETUP = """
import asyncio, torch, support.hasty
%load_ext ostinato

def fresh():
    torch.manual_seed(0)
    return torch.nn.Linear(3, 3)

def train(model, steps):
    for step in range(steps):
        loss = torch.tanh(model(torch.randn(2, 3))).square().mean()
        model.zero_grad()
        loss.backward()
        torch.nn.init.constant_(model.bias, 0.5)
        if step % 20 == 0:
            print(step)
    return round(loss.item(), 4)
"""

LOOP = """
model, total = fresh().requires_grad_(False), 0.0
for step in range(200):
    x = torch.randn(2, 3)
    y = (model(x).tanh() * 2).sum()
    total += y.item()
    {}
"""


@dataclass
class Cell:
    number: int = 0
    out: str = ""
    err: str = ""
    shown: list = field(default_factory=list)
    error: list = field(default_factory=list)

    @property
    def replayed(self):
        return int(re.search(r"this cell replayed about (\d+)%", self.err)[1])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    manager = jupyter_client.KernelManager(transport="ipc", ip=str(folder / "k"))
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=folder, env=environment(IPYTHONDIR=str(folder)))
    client = manager.client()

    def run(code):
        cell = Cell()

        def note(message):
            kind, content = message["msg_type"], message["content"]
            if kind == "stream":
                name = content["name"].removeprefix("std")
                setattr(cell, name, getattr(cell, name) + content["text"])
            elif kind in ("execute_result", "display_data"):
                cell.shown.append(content["data"]["text/plain"])
            elif kind == "error":
                cell.error = [re.sub(r"\x1b\[[\d;]*m", "", part) for part in content["traceback"]]

        reply = client.execute_interactive(code, output_hook=note, timeout=200, stop_on_error=False)
        cell.number = reply["content"]["execution_count"]
        return cell

    try:
        client.start_channels()
        client.wait_for_ready(120)
        assert not run(SETUP).error
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def both(run, code):
    """Run a cell with the magic, and require all but the report to be as in a plain cell."""
    plain, fast = run(f"# %%ostinato\n{code}"), run(f"%%ostinato\n{code}")
    assert (fast.out, fast.shown) == (plain.out, plain.shown)
    assert fast.err.partition("ostinato: this cell")[0] == plain.err
    renamed = [part.replace(f"In[{fast.number}]", f"In[{plain.number}]") for part in fast.error]
    assert renamed == plain.error
    return fast


def test_a_loop_replays_and_leaves_its_names_and_its_value(run):
    before = run("names = set(globals()) | {'names'}")
    cell = both(run, LOOP.format("print(end='')") + "round(total, 3)")
    assert cell.replayed > 50 and len(cell.shown) == 1
    assert f"In[{cell.number}]:5-7" in cell.err and "print(end='')" in cell.err
    assert cell.number == before.number + 2
    assert run(f"_, Out[{cell.number}], step").shown == [f"({cell.shown[0]}, {cell.shown[0]}, 199)"]
    new = run("sorted(n for n in globals().keys() - names if n[0] != '_')")
    assert new.shown == ["['model', 'step', 'total', 'x', 'y']"]


def test_a_function_of_an_earlier_cell_gains(run):
    cell = both(run, "train(fresh(), 100)")
    assert cell.replayed > 50 and "In[1]:" in cell.err and " train " in cell.err
    assert run("train.__code__.co_names[0]").shown == ["'range'"]


def test_magics_and_await_work_inside_the_cell(run):
    cell = both(run, "%env SOME_NAME=1" + LOOP.format("await asyncio.sleep(0)") + "step;")
    assert cell.replayed > 50 and "SOME_NAME=1" in cell.out and not cell.shown
    assert both(run, "await asyncio.sleep(0, 'woken')").shown == ["'woken'"]


@pytest.mark.parametrize(
    "line",
    [
        "z = y + x[step // 90]",
        "z = torch.nn.functional.embedding(torch.ones(1).long() * (step // 90), x)",
    ],
)
def test_an_error_in_a_replayed_line_has_its_plain_traceback(run, line):
    cell = both(run, LOOP.format(line))
    assert cell.replayed > 30 and "IndexError" in cell.error[-1]
    assert run("step").shown == ["180"]
    assert "ostinato" not in run("1").err


def test_an_interrupt_shows_no_frame_of_ours(run):
    alarm = "signal.signal(signal.SIGALRM, signal.default_int_handler), signal.setitimer(0, 0.05)"
    cell = run(
        "%%ostinato\nimport signal\nw = torch.eye(64)\nfor step in range(10**9):\n"
        f"    y = (w @ w @ w @ w).sum()\n    if step == 2000: print({alarm})"
    )
    assert cell.replayed > 0 and "KeyboardInterrupt" in cell.error[-1]
    assert not any(part.startswith("File ") for part in cell.error)


@pytest.mark.parametrize("code", ["x = = 1", "train(None, 1)", "undefined"])
def test_other_errors(run, code):
    assert both(run, code).error


@pytest.mark.parametrize("magics", ["%%time\n%%ostinato", "%%ostinato\n%%time"])
def test_it_can_be_timed(run, magics):
    cell = run(magics + LOOP.format("print(end='')") + "step")
    assert cell.replayed > 50 and "Wall time" in cell.out and cell.shown == ["199"]


def test_a_cold_cell_says_so(run):
    assert "none of its tensor work was hot" in both(run, "torch.ones(1)").err


def test_arguments_are_refused(run):
    assert "takes no arguments" in run("%%ostinato fast\n1").err


def test_it_can_be_loaded_again(run):
    run("%unload_ext ostinato")
    assert "not found" in run("%%ostinato\n1").err
    run("%load_ext ostinato")
    assert run("%%ostinato\n1").err.count("ostinato: this cell") == 1
