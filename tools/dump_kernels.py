"""Writes what the compiler generates for a set of programs, to compare two commits by `diff -r`.

    python tools/dump_kernels.py FOLDER [CASE ...]

It dumps the checkout that it lies in. Each case gets a folder with those of these files that apply:

    graph_N.txt      each graph after the passes, in the order of compiling
    plan_N.txt       each plan
    kernels.ll       the LLVM modules of the kernels, and of the routines that they call
    triton.txt       the Triton kernels
    assumptions.txt  how many conditions on symbolic sizes the recorder and the compiler made
    glue.ll          all other LLVM modules, such as the runner, the dispatcher and the guard walker
    guards.txt       how many guards and effects each compiled recording has

Compare dumps from one machine and one environment. The processor's features and the versions of
Python and torch also shape the code.
"""

import argparse
import functools
import hashlib
import multiprocessing
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / "src"), str(ROOT)]

import ostinato  # noqa: E402
from benchmarks.workloads import WORKLOADS  # noqa: E402

NEED_DOWNLOADS = ("minilm_embed", "resnet50_classify")
ISAS = ("avx512", "avx2", "generic")
# The number of cores decides how a matrix product is cut into tasks.
CORES = 8
MOST_CALLS = 12
# `jit` moves to symbolic sizes at the third set of sizes.
BATCHES = (5, 7, 9, 11, 13, 6, 10, 12, 14, 15, 17, 19)


@dataclass
class Dump:
    """What one case has generated so far."""

    graphs: list[Any] = field(default_factory=list)
    plans: list[Any] = field(default_factory=list)
    modules: list[Any] = field(default_factory=list)
    triton: list[str] = field(default_factory=list)
    guards: list[str] = field(default_factory=list)
    signatures: list[Any] = field(default_factory=list)
    domains: list[Any] = field(default_factory=list)


# Hooks. Only this section names the compiler's internals, so only it has to follow a refactor.


def install_hooks(dump: Dump) -> None:
    """Pin the number of cores, and make the compiler add what it generates to `dump`."""
    from ostinato import passes, plan
    from ostinato.cpu import target
    from ostinato.cpu.builder import Module
    from ostinato.ir.polynomial import Domain
    from ostinato.ir.recipe import Guard
    from ostinato.ir.specialise import Signature
    from ostinato.runtime.guards.guarded_call import GuardedCall

    def add_recipe(recipe: Any) -> None:
        guards = sum(isinstance(step, Guard) for step in recipe.before)
        loads = len(recipe.before) - guards
        dump.guards.append(f"{guards} guards, {loads} loads, {len(recipe.after)} steps of effects")

    replace_function(target.usable_cores, lambda: CORES)
    watch_results(passes.optimise, dump.graphs.append)
    watch_results(plan.make_plan, dump.plans.append)
    watch_instances(Module, dump.modules.append)
    watch_instances(GuardedCall, lambda call: add_recipe(call.recipe))
    watch_instances(Signature, dump.signatures.append)
    watch_instances(Domain, dump.domains.append)


def triton_kernels(graph: Any) -> Iterator[str]:
    """The text of each Triton kernel of a graph on the GPU. This needs no GPU and no Triton."""
    from ostinato.cuda import tiles
    from ostinato.cuda.executable import plan_graph
    from ostinato.plan.steps import Loop

    for plan in plan_graph(graph).plans.values():
        for step in plan.steps:
            if isinstance(step, Loop):
                source = tiles.write(step.kernel)
                yield f"# {source.programs} programs\n{source.text}"


def count_assumptions(dump: Dump) -> list[str]:
    """Lines with the number of conditions on sizes in each recording and each symbolic compile."""
    recorded = distinct(f"{len(each.assumptions)} from recording" for each in dump.signatures)
    return [*recorded, *(f"{len(each.assumptions)} from compiling" for each in dump.domains)]


def is_kernel(module: str) -> bool:
    """Whether LLVM text exports a function with the signature of a kernel."""
    return bool(re.search(r'define i32 @"[^"]*"\(ptr %a0, i64 %a1, i64 %a2, ptr %a3\)', module))


# Patching. Each case has a process of its own, so nothing is put back.


def replace_function(old: Callable[..., Any], new: Callable[..., Any]) -> None:
    """Replace a function in every module of the package that has imported it."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "ostinato":
            vars(module).update({key: new for key, value in vars(module).items() if value is old})


def watch_results(function: Callable[..., Any], note: Callable[[Any], None]) -> None:
    """Pass each result of `function` to `note`."""

    def watched(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        note(result)
        return result

    replace_function(function, watched)


def watch_instances(kind: Any, note: Callable[[Any], None]) -> None:
    """Pass each new instance of a class to `note`."""
    initialise = kind.__init__

    def watched(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        note(self)

    kind.__init__ = watched


def compile_quickly() -> None:
    """Turn off LLVM's optimiser, which runs after the text is dumped and takes most of the time."""
    create = llvm.Target.create_target_machine
    llvm.Target.create_target_machine = lambda *args, **kwargs: create(*args, **kwargs | {"opt": 0})


# Cases


class Text(nn.Module):
    """A model with an embedding, a norm, matrix products, a softmax and a reduction."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.norm = nn.Embedding(50, 24), nn.LayerNorm(24)
        self.query, self.head = nn.Linear(24, 24), nn.Linear(24, 10)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.norm(self.embed(tokens))
        weights = (self.query(x) @ x.transpose(1, 2)).softmax(-1)
        return self.head(F.gelu(weights @ x).mean(1))

    @staticmethod
    def example(batch: int) -> Tensor:
        return torch.randint(50, (batch, 2 * batch + 3))


class Images(nn.Module):
    """A model with convolutions, pooling and a reduction."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 10, 3)

    def forward(self, images: Tensor) -> Tensor:
        return self.second(F.max_pool2d(self.first(images).relu(), 2)).sum((2, 3))

    @staticmethod
    def example(batch: int) -> Tensor:
        return torch.randn(batch, 3, 12, 12)


def call_until_replayed(jitted: Any, call: Callable[[int], Any]) -> None:
    """Run `call(0)`, `call(1)` and so on, until `jitted` has replayed."""
    for index in range(MOST_CALLS):
        call(index)
        if jitted.stats.replays:
            return
    raise RuntimeError(f"nothing replayed in {MOST_CALLS} calls:\n{jitted.explain()}")


def run_workload(name: str, dump: Dump, rng: str | None = None) -> None:
    """Compile the whole step of a benchmark's workload."""
    workload = WORKLOADS[name]()
    step = ostinato.jit(workload.step(workload.model), rng=rng)
    call_until_replayed(step, lambda _: step(*workload.inputs))


def run_forward(kind: Any, dump: Dump) -> None:
    """Compile inference for symbolic sizes."""
    model = ostinato.jit(kind())
    with torch.no_grad():
        call_until_replayed(model, lambda index: model(kind.example(BATCHES[index])))


def run_training(kind: Any, dump: Dump) -> None:
    """Compile a whole training step for symbolic sizes."""
    model = kind()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    @ostinato.jit
    def step(x: Tensor, labels: Tensor) -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()

    def call(index: int) -> None:
        step(kind.example(BATCHES[index]), torch.randint(10, (BATCHES[index],)))

    call_until_replayed(step, call)


def run_autograd(dynamic: bool, dump: Dump) -> None:
    """Compile a forward pass, and the backward pass that autograd runs after it."""
    model = ostinato.jit(Text())
    call_until_replayed(model, lambda i: model(Text.example(BATCHES[i * dynamic])).sum().backward())


def run_trace(dynamic: bool, dump: Dump) -> None:
    """Compile a trace for inference and for training."""
    traced = ostinato.trace(Text(), Text.example(BATCHES[0]), dynamic=dynamic, check_trace=False)
    with torch.no_grad():
        traced(Text.example(BATCHES[0]))
    for index in range(5):
        traced(Text.example(BATCHES[index * dynamic])).sum().backward()


def run_backend(dynamic: bool, dump: Dump) -> None:
    """Compile a forward and a backward graph through `torch.compile`."""
    model = torch.compile(Text(), backend="ostinato", dynamic=dynamic, fullgraph=True)
    for index in range(3):
        model(Text.example(BATCHES[index * dynamic])).sum().backward()


def run_triton(kind: Any, dump: Dump) -> None:
    """Write Triton for a model's loss and gradients, traced on the CPU and relabelled as CUDA."""
    model = kind()

    def gradients(x: Tensor) -> tuple[Tensor, ...]:
        loss = model(x).logsumexp(-1).mean()
        return loss, *torch.autograd.grad(loss, list(model.parameters()))

    traced = ostinato.trace(gradients, kind.example(5), dynamic=False, check_trace=False)
    text = re.sub(r"%\d+: \w+\[.*?\](\{.*?\})?", r"\g<0> on cuda:0", str(traced.graph))
    graph = ostinato.Graph.parse(text.replace("device('cpu')", "device('cuda:0')"))
    dump.triton += triton_kernels(graph)


def all_cases() -> dict[str, Callable[[Dump], None]]:
    """Every case, by name."""
    partial = functools.partial
    cases = {name: partial(run_workload, name) for name in WORKLOADS if name not in NEED_DOWNLOADS}
    cases["rand_chain_philox"] = partial(run_workload, "rand_chain", rng="philox")
    for name, kind in (("text", Text), ("images", Images)):
        cases[f"symbolic_{name}_forward"] = partial(run_forward, kind)
        cases[f"symbolic_{name}_train"] = partial(run_training, kind)
        cases[f"triton_{name}"] = partial(run_triton, kind)
    for name, run in (("autograd", run_autograd), ("trace", run_trace), ("backend", run_backend)):
        cases[f"{name}_fixed"] = partial(run, False)
        cases[f"{name}_dynamic"] = partial(run, True)
    return cases


# Text that is the same in every run

_SYMBOL = re.compile(r'@"([^"]*)"')


def distinct(texts: Iterable[str]) -> list[str]:
    """The texts in order, without repeats."""
    return list(dict.fromkeys(texts))


def masked(graph_or_plan: Any) -> str:
    """The text of a graph or a plan, without its source lines and without objects' addresses."""
    text = re.sub(r"(?m)^ *# .*\n|  # .*", "", str(graph_or_plan))
    return re.sub(r"<[\w.]+ object at 0x[0-9a-f]+>", "<object>", text)


def masked_module(module: str) -> str:
    """Return LLVM text without the addresses that it embeds."""
    return re.sub(r"inttoptr \(i64 \d{6,}", "inttoptr (i64 0", module)


def defined_in(module: str) -> list[str]:
    """The names of the functions that LLVM text defines."""
    return re.findall(r'(?m)^define [^@]*@"([^"]*)"', module)


def split_modules(dump: Dump) -> tuple[list[str], list[str]]:
    """The masked LLVM modules: the kernels with the routines that they call, and then the rest.

    A routine's name may be the `repr` of a class, so a hash of its code takes the name's place.
    """
    modules = distinct(masked_module(str(module.source)) for module in dump.modules)
    routine_names = {name for module in dump.modules for name in module.routines}
    routines = {n: m for m in modules for n in defined_in(m) if n in routine_names}

    def renamed(module: str, own: str | None = None) -> str:
        def rename(match: re.Match[str]) -> str:
            name = match[1]
            return '@"self"' if name == own else hashed(name) if name in routines else match[0]

        return _SYMBOL.sub(rename, module)

    @functools.cache
    def hashed(name: str) -> str:
        digest = hashlib.sha256(renamed(routines[name], own=name).encode()).hexdigest()
        return f'@"routine.{digest[:12]}"'

    def in_order(some: Iterable[str]) -> list[str]:
        # Neither the order of compiling nor a new hash should move a module within its file.
        return sorted(set(map(renamed, some)), key=lambda m: (_SYMBOL.sub("", m), m))

    kernels = list(filter(is_kernel, modules))
    for module in kernels:  # The list grows, since routines call routines.
        called = {routines[name] for name in _SYMBOL.findall(module) if name in routines}
        kernels += called.difference(kernels)
    return in_order(kernels), in_order(set(modules).difference(kernels))


def files_of(dump: Dump) -> dict[str, str]:
    """The text of each file of a case, by name."""
    # Printing a symbolic size compares it, which can add an assumption. So the count comes first.
    files = {"assumptions.txt": count_assumptions(dump), "guards.txt": dump.guards}
    files |= {f"graph_{index}.txt": [masked(each)] for index, each in enumerate(dump.graphs)}
    files |= {f"plan_{index}.txt": [masked(each)] for index, each in enumerate(dump.plans)}
    files["kernels.ll"], files["glue.ll"] = split_modules(dump)
    files["triton.txt"] = distinct(dump.triton)
    return {name: "\n".join(parts) + "\n" for name, parts in files.items() if parts}


# Running


def dump_case(name: str, folder: Path) -> None:
    """Run one case in this process, and write its files."""
    warnings.simplefilter("error", ostinato.EagerWarning)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dump = Dump()
    compile_quickly()
    install_hooks(dump)
    all_cases()[name](dump)
    files = files_of(dump)
    # A hook that a refactor has bypassed must not give two empty dumps that agree.
    needed = ("graph_0.txt", "plan_0.txt", "triton.txt" if dump.triton else "kernels.ll")
    if missing := [file for file in needed if file not in files]:
        raise RuntimeError(f"{name} gave no {missing[0]}; check `install_hooks`")
    (folder / name).mkdir()
    for file, text in files.items():
        (folder / name / file).write_text(text)


def parse_arguments() -> argparse.Namespace:
    """The command line's arguments. Exits with a message if they cannot be used."""
    cases = all_cases()
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="cases:\n  " + "\n  ".join(cases),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    parser.add_argument("cases", nargs="*", default=[], help="the cases to run; by default, all")
    parser.add_argument("--isa", choices=ISAS, default=ISAS[0], help="default: %(default)s")
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.cases if name not in cases]:
        parser.error(f"there is no case {unknown[0]!r}. The cases are: {', '.join(cases)}")
    try:
        arguments.folder.mkdir(parents=True, exist_ok=True)
        if any(arguments.folder.iterdir()):
            parser.error(f"{arguments.folder} is not empty. Give a new folder, or remove this one.")
    except OSError as error:
        parser.error(f"{arguments.folder} cannot be used as a folder: {error.strerror}")
    arguments.cases = distinct(arguments.cases or cases)
    return arguments


def main() -> int:
    """Dump each case in a process of its own, one at a time. Returns the exit status."""
    arguments = parse_arguments()
    for name in ("OSTINATO_DISABLE", "OSTINATO_VERIFY", "PYTEST_CURRENT_TEST"):
        os.environ.pop(name, None)
    os.environ.update(OSTINATO_CACHE_DIR="", OSTINATO_ISA=arguments.isa)
    os.environ.update(OMP_NUM_THREADS="1", PYTHONHASHSEED="0")
    # The server starts with that environment, and makes the slow imports once for all cases.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    print(f"Dumping {Path(ostinato.__file__).parent} for {arguments.isa}", flush=True)
    failed = []
    for name in arguments.cases:
        began = time.monotonic()
        process = context.Process(target=dump_case, args=(name, arguments.folder))
        process.start()
        process.join()
        if process.exitcode:
            failed.append(name)
        outcome = "failed" if process.exitcode else f"{time.monotonic() - began:.1f} s"
        print(f"{name:26}{outcome:>8}", flush=True)
    if failed:
        print(f"These cases failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
