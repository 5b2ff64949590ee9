"""Turns generators of LLVM IR into machine code in this process, once for each description."""

import collections
import ctypes
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm

from ostinato.cpu import symbols, target
from ostinato.cpu.builder import Module
from ostinato.cpu.target import Target
from ostinato.diagnostics import Unsupported

Generator = Callable[[Module], None]


@dataclass(frozen=True, slots=True)
class Object:
    """Relocatable machine code, with the names that it defines and those that it needs."""

    image: bytes
    exports: tuple[str, ...]
    imports: tuple[str, ...]
    routines: tuple[str, ...]


class Code:
    """Loaded functions. Their addresses are valid only while this object is held."""

    def __init__(self, library: Any, exports: tuple[str, ...], callees: list["Code"]) -> None:
        self._library = library
        self._callees = callees
        self._addresses = {name: library[name] for name in exports}

    def address(self, name: str) -> int:
        return self._addresses[name]

    def function(self, name: str, result: Any, *parameters: Any, gil: bool = False) -> Any:
        """A ctypes function, which holds this code; it keeps the GIL if `gil`."""
        prototype = ctypes.PYFUNCTYPE if gil else ctypes.CFUNCTYPE
        function: Any = prototype(result, *parameters)(self.address(name))
        function.code = self
        return function


# A fork waits for this lock, so no child starts with LLVM in the middle of a compilation.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
_loaded: weakref.WeakValueDictionary[Hashable, Code] = weakref.WeakValueDictionary()
# Code outlives its last program for a while, since the next recording tends to need it again.
_recent: collections.deque[Code] = collections.deque(maxlen=512)
_serial = itertools.count()


def compile(key: Hashable | None, generate: Generator, *, quick: bool = False) -> Code:
    """The code that `generate` writes for the current target; it is called only if need be.

    `key` describes the code completely, and so does its `repr`, which names it on disk. Code with
    the key None is not kept. `quick` is for long code without hot loops: it compiles several times
    sooner, and runs slower.
    """
    chosen = target.current()
    with _lock:
        if key is None:
            return _build(_generated(generate, chosen), quick)
        code = _loaded.get((key, chosen))
        if code is None:
            code = _loaded[key, chosen] = _build(_generated(generate, chosen), quick)
            _recent.append(code)
        return code


def assembly(generate: Generator) -> str:
    """What `generate` compiles to, for reading."""
    chosen = target.current()
    with _lock:
        machine = _machine(chosen, False)
        return machine.emit_assembly(_optimised(_generated(generate, chosen), machine))


def _generated(generate: Generator, chosen: Target) -> Module:
    module = Module(chosen)
    generate(module)
    return module


def _build(module: Module, quick: bool) -> Code:
    callees = [compile(("routine", name), write) for name, write in module.routines.items()]
    return _load(_assemble(module, quick), callees)


def _assemble(module: Module, quick: bool) -> Object:
    machine = _machine(module.target, quick)
    image = machine.emit_object(_optimised(module, machine))
    return Object(image, tuple(module.exports), tuple(module.imports), tuple(module.routines))


def _optimised(module: Module, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module.ir.triple, module.ir.data_layout = machine.triple, str(machine.target_data)
    parsed = llvm.parse_assembly(str(module), llvm.create_context())
    parsed.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(0)))
    return parsed


def _load(code: Object, callees: list[Code]) -> Code:
    library = llvm.JITLibraryBuilder().add_object_img(code.image).add_current_process()
    for name in code.imports:
        library.import_symbol(name, symbols.address(name))
    for name, callee in zip(code.routines, callees):
        library.import_symbol(name, callee.address(name))
    for name in code.exports:
        library.export_symbol(name)
    try:
        return Code(library.link(_linker(), f"ostinato{next(_serial)}"), code.exports, callees)
    except RuntimeError as error:
        raise Unsupported(f"its machine code cannot be loaded ({error})") from error


@functools.cache
def _native_target() -> llvm.Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple())


@functools.cache
def _machine(chosen: Target, quick: bool) -> llvm.TargetMachine:
    return _native_target().create_target_machine(
        chosen.cpu, chosen.features, opt=0 if quick else 2, reloc="pic", codemodel="small"
    )


@functools.cache
def _linker() -> llvm.LLJIT:
    _native_target()
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
