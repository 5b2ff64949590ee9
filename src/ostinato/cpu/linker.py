"""Turns generators of LLVM IR into machine code in this process, once for each description."""

import collections
import contextlib
import ctypes
import functools
import itertools
import json
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm

from ostinato._torch.ambient import keeps_denormals
from ostinato.cpu import cache, headroom, symbols, target
from ostinato.cpu.builder import Module
from ostinato.cpu.target import Target
from ostinato.diagnostics import Unsupported
from ostinato.interrupts import interrupt_in, reraise_interrupt

Generator = Callable[[Module], None]

# The memory that LLVM may take, with a wide margin: to compile, for each byte of IR, and to link.
_TO_COMPILE, _PER_BYTE, _TO_LINK = 32 << 20, 128, 16 << 20


@dataclass(frozen=True, slots=True)
class Object:
    """Relocatable machine code, with the names that it defines and those that it needs."""

    image: bytes
    exports: tuple[str, ...]
    imports: tuple[str, ...]
    routines: tuple[str, ...]

    def pack(self) -> bytes:
        return json.dumps([self.exports, self.imports, self.routines]).encode() + b"\n" + self.image

    @staticmethod
    def unpack(packed: bytes) -> "Object":
        names, _, image = packed.partition(b"\n")
        return Object(image, *map(tuple, json.loads(names)))


class Code:
    """Loaded functions. Their addresses are valid only while this object is held."""

    def __init__(self, library: Any, exports: tuple[str, ...], callees: list["Code"]) -> None:
        weakref.finalize(self, _unused.append, library).atexit = False
        self._callees = callees
        self._addresses = {name: library[name] for name in exports}

    def address(self, name: str) -> int:
        return self._addresses[name]

    def function(self, name: str, result: Any, *parameters: Any) -> Any:
        """Return an exported function as a ctypes function, which keeps this code loaded."""
        function: Any = ctypes.CFUNCTYPE(result, *parameters)(self.address(name))
        function.code = self
        return function


# A fork waits for this lock, so no child starts with LLVM in the middle of a compilation.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
_loaded: weakref.WeakValueDictionary[Hashable, Code] = weakref.WeakValueDictionary()
# Code outlives its last executable for a while, since the next recording tends to need it again.
_recent: collections.deque[Code] = collections.deque(maxlen=512)
# The collector may run on any thread, so it leaves the unloading to whoever next holds the lock.
_unused: list[Any] = []
_serial = itertools.count()


def compile(key: Hashable | None, generate: Generator, *, quick: bool = False) -> Code:
    """Return the code that `generate` writes for the current target, from a cache if possible.

    `key` describes the code completely, and so does its `repr`, which names it on disk. Code with
    the key None is not kept. `quick` is for long code without hot loops: it compiles several times
    sooner, and runs slower.
    """
    chosen = target.current()
    with _lock, _mending_llvmlite(), _keeping_interrupts():
        while _unused:
            _unused.pop().close()
        return _compile(key, generate, chosen, quick)


def _compile(key: Hashable | None, generate: Generator, chosen: Target, quick: bool) -> Code:
    code = None if key is None else _find(key, chosen)
    if code is None:
        module = _generated(generate, chosen)
        callees = [compile(_routine(name), write) for name, write in module.routines.items()]
        assembled = _assemble(module, quick)
        code = _load(assembled, callees)
        if key is not None:
            description = _describe(key, chosen)
            _remember(key, description, code)
            if _means_the_same_elsewhere(description):
                cache.write(description, assembled.pack())
    return code


@contextlib.contextmanager
def _mending_llvmlite() -> Iterator[None]:
    """Finish what llvmlite was doing when an exception came, such as a signal handler's.

    It takes its lock and frees its objects in Python code. So the lock may stay taken, and the
    collector may free an object for the second time.
    """
    try:
        yield
    except BaseException as error:
        with contextlib.suppress(RuntimeError, AttributeError):  # This thread does not hold it.
            llvm.ffi.lib._lock._lock.release()
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_code is llvm.ffi.OutputString.close.__code__:
                frame.f_locals["self"]._ptr = None
            elif frame.f_code is llvm.ffi.ObjectRef.close.__code__:
                frame.f_locals["self"]._closed = True
        raise


@contextlib.contextmanager
def _keeping_interrupts() -> Iterator[None]:
    """Raise, at the end, an interrupt that came in one of llvmlite's many finalisers.

    Python would only print an exception from a finaliser.
    """
    thread, earlier = threading.get_ident(), sys.unraisablehook
    dropped: list[BaseException] = []

    def keep(report: Any) -> None:
        is_own = threading.get_ident() == thread and report.exc_value is not None
        if is_own and (found := interrupt_in(report.exc_value)):
            dropped.append(found)
        else:
            earlier(report)

    try:
        sys.unraisablehook = keep
        yield
    finally:
        if sys.unraisablehook is keep:
            sys.unraisablehook = earlier
    if dropped:
        raise dropped.pop()


def _routine(name: str) -> Hashable:
    return ("routine", name)


def _describe(key: Hashable, chosen: Target) -> str:
    # Equality alone would take -0.0 for 0.0, and True for 1.
    # A thread that flushes denormals also does so in the constants that it writes or folds.
    return f"{key!r} for {chosen.fingerprint}, keeping denormals: {keeps_denormals()}"


def _means_the_same_elsewhere(description: str) -> bool:
    """Return whether a description can name code on disk: no addresses, nothing abbreviated."""
    return " at 0x" not in description and "..." not in description


def _find(key: Hashable, chosen: Target) -> Code | None:
    """Return code from memory, or else from the disk if every routine that it calls is found."""
    description = _describe(key, chosen)
    code = _loaded.get((key, description))
    if code is None and (packed := cache.read(description)):
        assembled = Object.unpack(packed)
        callees = [found for name in assembled.routines if (found := _find(_routine(name), chosen))]
        if len(callees) == len(assembled.routines):
            code = _load(assembled, callees)
            _remember(key, description, code)
    return code


def _remember(key: Hashable, description: str, code: Code) -> None:
    _loaded[key, description] = code
    _recent.append(code)


def _generated(generate: Generator, chosen: Target) -> Module:
    module = Module(chosen)
    generate(module)
    return module


def _assemble(module: Module, quick: bool) -> Object:
    headroom.require(_TO_COMPILE)
    machine = _machine(module.target, quick)
    module.ir.triple, module.ir.data_layout = machine.triple, _data_layout(machine)
    text = str(module)
    headroom.require(_TO_COMPILE + _PER_BYTE * len(text))
    # A context frees its modules, so one that went first would have them freed twice. After a
    # failure the traceback may hold a module, and then the context is never freed.
    context = llvm.create_context()
    try:
        with llvm.parse_assembly(text, context) as parsed:
            _optimise(parsed, machine)
            image = machine.emit_object(parsed)
    except BaseException:
        context.detach()
        raise
    context.close()
    return Object(image, tuple(module.exports), tuple(module.imports), tuple(module.routines))


@functools.cache
def _data_layout(machine: llvm.TargetMachine) -> str:
    with machine.target_data as layout:
        return str(layout)


def _optimise(parsed: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    parsed.verify()
    with (
        llvm.create_pipeline_tuning_options(0) as options,
        llvm.create_pass_builder(machine, options) as builder,
        llvm.create_new_module_pass_manager() as passes,
    ):
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(parsed, builder)


def _load(code: Object, callees: list[Code]) -> Code:
    headroom.require(_TO_LINK)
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
        reraise_interrupt(error)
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
