"""Guards on torch's ambient state, and the states under which nothing is recorded."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ostinato._torch import ambient
from ostinato._torch.ambient import Probe
from ostinato._torch.recording import default_devices
from ostinato.diagnostics import Refusal, Unsupported
from ostinato.ir.graph import Node
from ostinato.record.sources import user_line
from ostinato.record.state.guards import Guards

_ADVICE = "Calls made outside that context are still replayed."
_DESCRIPTIONS = {
    ambient.forward_level: "the level of forward-mode differentiation",
    ambient.keeps_denormals: "whether denormals are kept (set_flush_denormal)",
}


def ambient_refusal() -> Refusal | None:
    """Return a refusal if a mode or transform that must see each operator is active."""
    for probe, (expected, what) in ambient.QUIET.items():
        if probe() != expected:
            return Refusal(what, user_line(), _ADVICE)
    if ambient.function_mode_count() and None in default_devices():
        return Refusal("a TorchFunctionMode is active", user_line(), _ADVICE)
    return None


class Settings:
    """Torch's settings before a call. They are read with no mode of the recorder's active."""

    def __init__(self) -> None:
        self._values: dict[Probe, Any] = {probe: probe() for probe in ambient.RESTORED}

    def require_restored(self) -> None:
        for probe, value in self._values.items():
            if probe() != value:
                raise Unsupported(
                    f"it leaves one of torch's settings changed ({name_of(probe)})",
                    advice="Change that setting outside the function, or with a `with` block.",
                )

    def guard(self, guards: Guards, asked: dict[Probe, None], nodes: list[Node]) -> None:
        """Guard the settings that all calls depend on, those `asked` for, and those of `nodes`."""
        probes = dict.fromkeys(ambient.GUARDED) | asked
        if self._values[ambient.any_autocast]:
            probes |= dict.fromkeys(ambient.AUTOCAST)
        if self._values[ambient.function_mode_count]:
            probes[default_devices] = None
        if self._values[ambient.is_deterministic]:
            probes |= dict.fromkeys(ambient.DETERMINISM)
        probes |= dict.fromkeys(switches_for(nodes))
        for probe in probes:
            guards.require(name_of(probe), probe, probe())


def switches_for(nodes: Sequence[Node]) -> Iterator[Probe]:
    """Yield the settings that these operators consult, beyond those that are always guarded."""
    names = " ".join(map(str, {node.op for node in nodes}))
    for pattern, switches in ambient.SWITCHES.items():
        if re.search(pattern, names):
            yield from switches
    types = [value.type for node in nodes for value in node.results if value]
    if any(type_.dtype is torch.float16 for type_ in types):
        yield from ambient.HALF
    if any(device.type == "cuda" for device in {type_.device for type_ in types}):
        yield from ambient.CUDA


def name_of(probe: Any) -> str:
    if probe in _DESCRIPTIONS:
        return _DESCRIPTIONS[probe]
    name = getattr(probe, "func", probe).__name__.lstrip("_")
    return f"{name}({', '.join(map(str, getattr(probe, 'args', ())))})"
