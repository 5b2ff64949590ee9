"""Has LLVM turn IR into relocatable machine code. Several threads may do so at once."""

import collections
import contextlib
import ctypes
import functools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import llvmlite.binding as llvm

from ostinato.cpu import headroom
from ostinato.cpu.source import Source
from ostinato.cpu.target import Target
from ostinato.interrupts import interrupt_in

# The memory that LLVM may take, with a wide margin: to compile, and for each byte of IR.
_TO_COMPILE, _PER_BYTE = 32 << 20, 192

# A machine takes a while to set up, and only one thread may use it at a time.
_idle: dict[tuple[Target, bool], list[llvm.TargetMachine]] = collections.defaultdict(list)


def assemble(source: Source, target: Target, optimise: bool) -> bytes:
    """Return an object file. Unless it is to `optimise`, this is four times as quick."""
    text = str(source)
    headroom.require(_TO_COMPILE + _PER_BYTE * len(text))
    idle = _idle[target, optimise]
    try:
        machine = idle.pop()
    except IndexError:
        machine = native_target().create_target_machine(
            target.cpu, target.features, opt=2 if optimise else 0, reloc="pic", codemodel="small"
        )
    # A context frees its modules, so one that went first would have them freed twice. After a
    # failure the traceback may hold a module, and then the context is never freed.
    context = llvm.create_context()
    try:
        with llvm.parse_assembly(_header(machine) + text, context) as parsed:
            parsed.verify()
            if optimise:
                _simplify(parsed, machine)
            image = _emit_unlocked(machine, parsed) if optimise else machine.emit_object(parsed)
    except BaseException:
        context.detach()
        raise
    finally:
        idle.append(machine)
    context.close()
    return image


@functools.cache
def native_target() -> llvm.Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(llvm.get_process_triple())


@functools.cache
def _header(machine: llvm.TargetMachine) -> str:
    with machine.target_data as layout:
        return f'target triple = "{machine.triple}"\ntarget datalayout = "{layout}"\n'


def _simplify(parsed: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    with (
        llvm.create_pipeline_tuning_options(0) as options,
        llvm.create_pass_builder(machine, options) as builder,
        llvm.create_new_module_pass_manager() as passes,
    ):
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(parsed, builder)


def _emit_unlocked(machine: llvm.TargetMachine, parsed: llvm.ModuleRef) -> bytes:
    """Do what `machine.emit_object` does, without llvmlite's one lock on all of LLVM.

    The lock is needless here, as no other thread has this machine or this module's context.
    """
    library = llvm.ffi.lib
    with llvm.ffi.OutputString() as error:
        buffer = _unlocked(library.LLVMPY_TargetMachineEmitToMemory)(machine, parsed, 1, error)
        if not buffer:
            raise RuntimeError(str(error))
    try:
        start, size = library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        library.LLVMPY_DisposeMemoryBuffer(buffer)


def _unlocked(function: Any) -> Callable[..., Any]:
    return getattr(function, "_cfn", function)


@contextlib.contextmanager
def mending_llvmlite() -> Iterator[None]:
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
def keeping_interrupts() -> Iterator[None]:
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
