"""The processor that code is generated for: its vector width, registers, caches and features.

`OSTINATO_ISA=avx512|avx2|generic` overrides the choice. An instruction set that the host lacks
keeps its vector width and register count, and LLVM splits the vectors into what the host can run,
so any host can test any width.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm
import torch

from ostinato import config
from ostinato.cpu import symbols
from ostinato.cpu.types import Type
from ostinato.diagnostics import Unsupported


@dataclass(frozen=True)
class Target:
    """A processor to compile for. `cpu` and `features` go to LLVM, and the rest shape the code."""

    isa: str
    vector_bits: int
    registers: int
    cpu: str
    features: str
    cores: int
    #: The sizes of a core's first and second caches of data.
    l1_bytes: int
    l2_bytes: int

    def lanes(self, element: Type) -> int:
        """Return how many of `element` fill a register."""
        return self.vector_bits // element.bits

    def has(self, feature: str) -> bool:
        """Return whether the code may use an LLVM feature, such as "fma" or "avx512f"."""
        return f"+{feature}" in self.features.split(",")

    @functools.cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()

    @property
    def fuses(self) -> bool:
        """Whether `Builder.fma` rounds once."""
        return self.has("fma")


@dataclass(frozen=True, slots=True)
class _InstructionSet:
    """A value of `OSTINATO_ISA`, with the host's features that it needs and that it turns off."""

    vector_bits: int
    registers: int
    needs: tuple[str, ...]
    excludes: tuple[str, ...]  # prefixes of features


# Best first.
_INSTRUCTION_SETS = {
    "avx512": _InstructionSet(512, 32, ("avx512f", "avx512bw", "avx512dq", "avx512vl"), ()),
    "avx2": _InstructionSet(256, 16, ("avx2", "fma"), ("avx512", "avx10")),
    "generic": _InstructionSet(128, 16, (), ("avx", "fma", "f16c")),
}
ISAS = tuple(_INSTRUCTION_SETS)
# Work that was cut for more threads would make tasks that are too small.
_MOST_CORES = 32
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
# For each level of cache, in KB: the least that is believed, the usual size, and the most.
_CACHE_SIZES = {1: (16, 32, 128), 2: (256, 512, 2048)}

#: The most threads that one launch uses, and so the most that need scratch memory.
MAX_THREADS = max(os.cpu_count() or 1, torch.get_num_threads())


def current() -> Target:
    """Return the target that `OSTINATO_ISA` names, or else the host's best."""
    return _target(config.isa())


def usable_cores() -> int:
    """Return how many cores the process may use.

    OpenMP is asked first, since `OMP_PROC_BIND` makes it pin this thread to one of them.
    """
    if count := symbols.find("omp_get_num_procs"):
        return ctypes.CFUNCTYPE(ctypes.c_int)(count)()
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return usable or 1


def cache_bytes(level: int) -> int:
    """Return the size of a cache of data, or a usual size if the system does not say.

    It is always the first core's, so that processes agree where cores are of two kinds.
    """
    least, size, most = _CACHE_SIZES[level]
    with contextlib.suppress(OSError, ValueError):
        for cache in _CACHES.glob("index*"):
            found, kind = ((cache / name).read_text().strip() for name in ("level", "type"))
            if int(found) == level and kind != "Instruction":
                size = int((cache / "size").read_text().strip().removesuffix("K"))
    return min(max(size, least), most) << 10


@functools.cache
def _target(isa: str | None) -> Target:
    # Generated code takes for granted this calling convention, a 64-bit `long` and POSIX clocks.
    system = f"{platform.machine()} {platform.system()}"
    if system != "x86_64 Linux":
        raise Unsupported(f"machine code is generated for x86_64 Linux only, and this is {system}")
    host = llvm.get_host_cpu_features()
    if not isa:
        isa = next(n for n, s in _INSTRUCTION_SETS.items() if all(map(host.get, s.needs)))
    if isa not in _INSTRUCTION_SETS:
        raise Unsupported(f"OSTINATO_ISA is {isa!r}", advice=f"Use one of {', '.join(ISAS)}.")
    chosen = _INSTRUCTION_SETS[isa]
    # Sorting puts "-" after "+", where it also turns off the features that depend on it.
    features = ",".join(
        sorted(
            ("+" if present and not name.startswith(chosen.excludes) else "-") + name
            for name, present in host.items()
        )
    )
    name, cores = llvm.get_host_cpu_name(), min(usable_cores(), _MOST_CORES)
    caches = cache_bytes(1), cache_bytes(2)
    return Target(isa, chosen.vector_bits, chosen.registers, name, features, cores, *caches)
