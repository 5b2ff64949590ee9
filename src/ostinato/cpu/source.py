"""A module of LLVM IR as text, and the joining of many into one whose functions can be replaced."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

#: The array, in a joined module, of the addresses that its stubs jump to.
JUMPS = "jumps"

_ESCAPED = [chr(n) if 32 <= n < 127 and chr(n) not in '"\\@' else f"\\{n:02X}" for n in range(256)]


def quoted(content: bytes) -> str:
    """Return bytes as a string of LLVM's. It never holds anything that reads as a global's name."""
    return f'"{"".join([_ESCAPED[byte] for byte in content])}"'


@functools.lru_cache(maxsize=4096)
def global_name(name: str) -> str:
    return "@" + quoted(name.encode())


@dataclass(slots=True)
class Source:
    """The text of each function and datum that a module defines or uses, by name."""

    definitions: dict[str, str] = field(default_factory=dict)
    declarations: dict[str, str] = field(default_factory=dict)
    exports: list[str] = field(default_factory=list)
    #: Lines of the processor's own assembly language.
    assembly: list[str] = field(default_factory=list)

    @property
    def imports(self) -> list[str]:
        """The external functions and data that the code names."""
        return [name for name in self._undefined() if not name.startswith("llvm.")]

    def _undefined(self) -> list[str]:
        return [name for name in self.declarations if name not in self.definitions]

    def __str__(self) -> str:
        assembly = [f"module asm {quoted(line.encode())}" for line in self.assembly]
        declared = [self.declarations[name] for name in self._undefined()]
        return "\n".join([*assembly, *declared, *self.definitions.values()])


def stub(number: int) -> str:
    return f"stub.{number}"


def joined(sources: Sequence[Source], shared: Sequence[bool]) -> Source:
    """Return one module with all of these, which LLVM compiles much sooner than each alone.

    It exports a stub for each of their exports, numbered in order. Stub n jumps to the address in
    `JUMPS[n]`, so a store there replaces the function for every caller. The modules that are
    `shared` keep their exports' names, by which the others call them.
    """
    whole, bodies = Source(), []
    for at, (source, is_shared) in enumerate(zip(sources, shared, strict=True)):
        kept = source.exports if is_shared else ()
        names = {name: name if name in kept else f"{at}.{name}" for name in source.definitions}
        for name, text in source.definitions.items():
            for old, new in names.items():
                text = text.replace(global_name(old), global_name(new))
            whole.definitions[names[name]] = text
        whole.declarations |= {k: v for k, v in source.declarations.items() if k not in names}
        bodies += [f"ptr {global_name(names[name])}" for name in source.exports]
    table = f"[{len(bodies)} x ptr] [{', '.join(bodies)}]"
    whole.definitions[JUMPS] = f"{global_name(JUMPS)} = global {table}, align 8"
    whole.exports = [JUMPS, *map(stub, range(len(bodies)))]
    for at, name in enumerate(whole.exports[1:]):
        whole.assembly += [f".globl {name}", ".p2align 4", f"{name}: jmp *{JUMPS}+{8 * at}(%rip)"]
    return whole
