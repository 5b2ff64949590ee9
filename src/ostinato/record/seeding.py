"""Records the seeding of torch's generators, with a seed that may keep changing."""

from typing import Any

import torch

from ostinato._torch.generator import address
from ostinato.diagnostics import Unsupported
from ostinato.ir.generator import GENERATOR, draw_integer, manual_seed, seeded_generator
from ostinato.ir.graph import Value
from ostinato.record.aliases import Memory
from ostinato.record.scalars import numbers
from ostinato.record.state.code_profile import CodeProfile
from ostinato.record.state.obstacles import MOVE_IT
from ostinato.record.state.rebuild import Rebuilder
from ostinato.record.state.walk import Walk

_SEEDS = range(-(2**63), 2**64)
_ONLY_ON_THE_CPU = "it seeds a generator that is not the CPU's, which a replay would not"


def is_seed(seed: Any) -> bool:
    """Return whether `seed` is an integer that torch accepts, or a proxy for one."""
    return type(numbers.real(seed)) is int and numbers.real(seed) in _SEEDS


class Seeding:
    """Puts each `manual_seed` of one call on its tape."""

    def __init__(self, memory: Memory, code_profile: CodeProfile, walk: Walk | None) -> None:
        self._code_profile = code_profile
        self.memory, self.tape = memory, memory.tape
        given = [each.thing for each in walk.instances_of(torch.Generator)] if walk else []
        self._older = set(map(address, (torch.default_generator, *given)))
        #: The latest seed that `torch.manual_seed` gave to every device.
        self._of_devices: Any = None

    def seed(self, generator: torch.Generator, seed: Any) -> None:
        """Record `generator.manual_seed(seed)`. Each replay makes its own of a new generator."""
        if generator.device.type != "cpu":
            raise Unsupported(_ONLY_ON_THE_CPU, advice=MOVE_IT)
        self._code_profile.seeds = True
        if address(generator) in self._older:
            self.tape.call(manual_seed, (generator, numbers.operand(seed)), ())
            return
        value = Value(GENERATOR)
        self.tape.call(seeded_generator, [numbers.operand(seed)], [value])
        self.memory.generators[address(generator)] = generator, value

    def seed_all(self, seed: Any) -> None:
        """Record `torch.manual_seed(seed)`."""
        self.seed(torch.default_generator, seed)
        self._of_devices = numbers.unlisted(seed)

    def repeat_on_devices(self, build: Rebuilder) -> None:
        """Add the effect that seeds an accelerator's generators, from which no node may draw."""
        if any(node.op is draw_integer for node in self.tape.nodes):
            made = (each for node in self.tape.nodes for each in node.results if each)
            if any(each.type.device.type != "cpu" for each in made):  # An exit would keep the draw.
                raise Unsupported(
                    "it draws from NumPy's generator, and runs on a GPU", advice=MOVE_IT
                )
        if self._of_devices is None or (device := torch.accelerator.current_accelerator()) is None:
            return
        for node in self.tape.nodes:
            if node.draws and any(each and each.type.device.type != "cpu" for each in node.results):
                raise Unsupported(_ONLY_ON_THE_CPU, node.source, MOVE_IT)
        module = torch.get_device_module(device)
        seed_all = getattr(module, "manual_seed_all", None) or module.manual_seed
        build.apply(seed_all, build.slot_for(self._of_devices))
