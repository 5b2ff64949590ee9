"""Turns generators of LLVM IR into machine code in this process, once for each description.

Code can start *quickly*: it is compiled without optimisation, and called through stubs. Other
threads then compile it properly, and point the stubs at that. Both compute the same bits.
"""

import collections
import ctypes
import functools
import itertools
import json
import logging
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm

from ostinato import config, workers
from ostinato._torch.ambient import keeps_denormals
from ostinato.cpu import cache, footprint, headroom, symbols, target
from ostinato.cpu.assembler import assemble, keeping_interrupts, mending_llvmlite, native_target
from ostinato.cpu.builder import Module
from ostinato.cpu.source import JUMPS, Source, joined, stub
from ostinato.cpu.target import Target
from ostinato.diagnostics import Unsupported
from ostinato.interrupts import reraise_interrupt

#: Writes a module. What it returns is kept with the code, and must be fit for JSON.
Generator = Callable[[Module], Any]

# The memory that must be free to link.
_TO_LINK = 16 << 20
_MOST_THREADS = 8

_log = logging.getLogger("ostinato")


@dataclass(frozen=True, slots=True)
class Interface:
    """The names that code defines and those that it needs, with what its generator returned."""

    exports: list[str]
    imports: list[str]
    routines: list[str]
    summary: Any

    def pack(self, image: bytes) -> bytes:
        names = [self.exports, self.imports, self.routines, self.summary]
        return json.dumps(names).encode() + b"\n" + image

    @staticmethod
    def unpack(packed: bytes) -> tuple["Interface", bytes]:
        names, _, image = packed.partition(b"\n")
        return Interface(*json.loads(names)), image


class _Library:
    """An object file in memory, which is unloaded some time after this object has gone."""

    def __init__(self, image: bytes, imports: dict[str, int], exports: Iterable[str]) -> None:
        headroom.require(_TO_LINK)
        builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        try:
            linked = builder.link(_linker(), f"ostinato{next(_serial)}")
        except RuntimeError as error:
            reraise_interrupt(error)
            raise Unsupported(f"its machine code cannot be loaded ({error})") from error
        weakref.finalize(self, _unused.append, linked).atexit = False
        self.addresses: dict[str, int] = {name: linked[name] for name in exports}
        footprint.shrink_soon()


class Code:
    """Functions. Their addresses are valid only while this object is held."""

    def __init__(self, interface: Interface, callees: list["Code"], chosen: Target) -> None:
        self.summary = interface.summary
        self._interface, self._callees, self._target = interface, callees, chosen
        self._externals = {name: symbols.address(name) for name in interface.imports}
        self._libraries: list[_Library] = []
        self._addresses: dict[str, int] | None = None
        #: Its IR, until optimised code is loaded, and the name to keep that under on disk.
        self._source: Source | None = None
        self._stored_as: str | None = None
        self._assembling: workers.Job[bytes] | None = None
        self._replacing: workers.Job[None] | None = None

    @property
    def is_optimised(self) -> bool:
        return self._source is None

    def address(self, name: str) -> int:
        if self._addresses is None:
            link([self])
        assert self._addresses is not None
        return self._addresses[name]

    def function(self, name: str, result: Any, *parameters: Any) -> Any:
        """Return an exported function as a ctypes function, which keeps this code loaded."""
        function: Any = ctypes.CFUNCTYPE(result, *parameters)(self.address(name))
        function.code = self
        return function

    def _load(self, image: bytes) -> None:
        """Load its optimised code. Its callees are loaded already."""
        routines = zip(self._interface.routines, self._callees)
        imports = self._externals | {name: callee.address(name) for name, callee in routines}
        self._libraries.append(library := _Library(image, imports, self._interface.exports))
        self._addresses, self._source = library.addresses, None

    def _assemble(self, source: Source) -> bytes:
        image = assemble(source, self._target, optimise=True)
        if self._stored_as:
            cache.write(self._stored_as, self._interface.pack(image))
        return image

    def _assemble_elsewhere(self) -> None:
        """Have another core start on the optimised code, if there is one."""
        if self._source and not (self._addresses or self._assembling) and self._target.cores > 1:
            work = functools.partial(self._assemble, self._source)
            if threads := _spare_threads(self._target):
                self._assembling = workers.submit(work)
                workers.hire(threads)

    def _optimise_now(self) -> None:
        if self._replacing:
            self._replacing.wait()  # If it was dropped, the first code goes on serving.
        elif self._source and self._addresses is None:
            job, self._assembling = self._assembling, None
            self._load(job.result() if job else self._assemble(self._source))

    def _replace(self, source: Source, first_jump: int) -> None:
        """Load the optimised code, and point the stubs at it."""
        try:
            self._load(self._assemble(source))
        except Exception as error:  # No caller is here to tell, and the first code is right.
            _log.warning("some code stays unoptimised: %s", error)
            return
        exports = self._interface.exports
        jumps = (ctypes.c_void_p * len(exports)).from_address(first_jump)
        for at, name in enumerate(exports):
            jumps[at] = self.address(name)


_lock = threading.RLock()
_loaded: weakref.WeakValueDictionary[Hashable, Code] = weakref.WeakValueDictionary()
# Code outlives its last executable for a while, since the next recording tends to need it again.
_recent: collections.deque[Code] = collections.deque(maxlen=512)
# The collector may run on any thread, so it leaves the unloading to whoever next holds the lock.
_unused: list[Any] = []
_serial = itertools.count()


def compile(key: Hashable | None, generate: Generator, *, quick: bool = True) -> Code:
    """Return the code that `generate` writes for the current target, from a cache if possible.

    `key` describes the code completely, and so does its `repr`, which names it on disk. Code with
    the key None is not kept. Unless it may start `quick`ly, it is optimised when this returns.
    """
    with _lock:
        code = request(key, generate)
        link([code], quick=quick)
        return code


def request(key: Hashable | None, generate: Generator, *, quick: bool = True) -> Code:
    """Do the first half of `compile`. Many requests cost less if they are `link`ed together."""
    workers.stop_if_closed()
    chosen = target.current()
    with _lock, mending_llvmlite(), keeping_interrupts():
        while _unused:
            _unused.pop().close()
        return _request(key, generate, chosen, is_urgent=not quick)


def link(codes: Iterable[Code], *, quick: bool = True) -> None:
    """Make the functions of these callable, and unless they may start `quick`ly, optimised."""
    with _lock, mending_llvmlite(), keeping_interrupts():
        unfinished: dict[Code, None] = {}
        for code in codes:
            _add_unoptimised(code, unfinished)
        new = [code for code in unfinished if code._addresses is None]
        if _may_start_quickly(quick):
            if not new:
                return
            if threads := _spare_threads(new[0]._target):
                return _start_quickly(new, threads)
        for code in new[1:]:
            code._assemble_elsewhere()
        if unfinished:  # This thread is about to wait, so its core is spare too.
            workers.hire(_spare_threads(target.current()) + 1)
        for code in unfinished:
            workers.stop_if_closed()
            code._optimise_now()


def _may_start_quickly(quick: bool) -> bool:
    # Where denormals are flushed, an operation that only one of the two leaves out would show.
    return quick and config.starts_unoptimised() and keeps_denormals()


def _spare_threads(chosen: Target) -> int:
    """Return how many threads may compile while this one goes on."""
    threads = max(1, min(chosen.cores - 1, _MOST_THREADS))
    has_room = workers.are_available() and headroom.is_free((threads + 1) * headroom.PER_THREAD)
    return threads if has_room else 0


def _add_unoptimised(code: Code, found: dict[Code, None]) -> None:
    """Add what is not yet optimised of the code and its callees, with the callees first."""
    for callee in code._callees:
        _add_unoptimised(callee, found)
    if not code.is_optimised:
        found[code] = None


def _start_quickly(codes: list[Code], threads: int) -> None:
    sources = [code._source for code in codes if code._source]
    imports: dict[str, int] = {}
    for code in codes:
        routines = zip(code._interface.routines, code._callees)
        imports |= code._externals
        imports |= {name: callee.address(name) for name, callee in routines if callee._addresses}
    called = {callee for code in codes for callee in code._callees}
    whole = joined(sources, [code in called for code in codes])
    library = _Library(assemble(whole, codes[0]._target, optimise=False), imports, whole.exports)
    count, is_stored = 0, config.cache_folder() is not None
    for code, source in zip(codes, sources, strict=True):
        stubs = [library.addresses[stub(count + at)] for at in range(len(source.exports))]
        jump = library.addresses[JUMPS] + count * ctypes.sizeof(ctypes.c_void_p)
        count += len(stubs)
        code._libraries.append(library)
        code._addresses = dict(zip(source.exports, stubs))
        work = functools.partial(code._replace, source, jump)
        code._replacing = workers.submit(work, lasting=is_stored and bool(code._stored_as))
    workers.hire_soon(threads)


def _request(key: Hashable | None, generate: Generator, chosen: Target, is_urgent: bool) -> Code:
    description = "" if key is None else _describe(key, chosen)
    if description and (code := _find(key, description, chosen)):
        return code
    module = Module(chosen)
    summary, source, routines = generate(module), module.source, module.routines
    callees = [_request(_routine(n), write, chosen, is_urgent) for n, write in routines.items()]
    imports = [name for name in source.imports if name not in routines]
    code = Code(Interface(source.exports, imports, list(routines), summary), callees, chosen)
    code._source = source
    if description:
        code._stored_as = description if _means_the_same_elsewhere(description) else None
        _remember(key, description, code)
    if is_urgent:
        code._assemble_elsewhere()
    return code


def _routine(name: str) -> Hashable:
    return ("routine", name)


def _describe(key: Hashable, chosen: Target) -> str:
    # Equality alone would take -0.0 for 0.0, and True for 1.
    # A thread that flushes denormals also does so in the constants that it writes or folds.
    return f"{key!r} for {chosen.fingerprint}, keeping denormals: {keeps_denormals()}"


def _means_the_same_elsewhere(description: str) -> bool:
    """Return whether a description can name code on disk: no addresses, nothing abbreviated."""
    return " at 0x" not in description and "..." not in description


def _find(key: Hashable, description: str, chosen: Target) -> Code | None:
    """Return code from memory, or else from the disk if every routine that it calls is found."""
    code = _loaded.get((key, description))
    if code is None and (packed := cache.read(description)):
        interface, image = Interface.unpack(packed)
        keys = map(_routine, interface.routines)
        callees = [
            found for each in keys if (found := _find(each, _describe(each, chosen), chosen))
        ]
        if len(callees) == len(interface.routines):
            code = Code(interface, callees, chosen)
            code._load(image)
            _remember(key, description, code)
    return code


def _remember(key: Hashable, description: str, code: Code) -> None:
    _loaded[key, description] = code
    _recent.append(code)


@functools.cache
def _linker() -> llvm.LLJIT:
    native_target()
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def _before_fork() -> None:
    """Let no child start with LLVM in the middle of a compilation, or with code to optimise."""
    _lock.acquire()
    try:
        workers.finish()
    finally:  # The fork goes ahead even after a Ctrl-C.
        workers.finish()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock.release
    )
