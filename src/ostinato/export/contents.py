"""All that a traced module holds, which is what an archive stores."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ostinato.export.traced_graph import TracedGraph

#: A "constant" is a buffer that `state_dict` leaves out. A "frozen" tensor is not even a buffer.
ROLES = ("parameter", "buffer", "constant", "frozen")


@dataclass(frozen=True, eq=False)
class Contents:
    """A traced module's graphs and state. Names are dotted paths; a tied tensor has several."""

    name: str
    traced_graphs: dict[str, TracedGraph]
    tensors: dict[str, tuple[str, Tensor]]
    #: Whether each submodule is in training mode; the module itself is "".
    modules: dict[str, bool]
    #: What `rng=` was: None, "philox" or a `Philox`.
    rng: Any = None
    #: The modules outside the traced one whose mode the program read. An archive has none.
    outsiders: dict[str, nn.Module] = field(default_factory=dict)

    @property
    def weights(self) -> dict[str, Tensor]:
        """The frozen tensors, which nothing writes."""
        return {name: tensor for name, (role, tensor) in self.tensors.items() if role == "frozen"}


def variant_name(method: str, number: int) -> str:
    """Return the key of a method's traced graph. Variants after the first serve other modes."""
    return f"{method}/{number}" if number else method


def method_of(name: str) -> str:
    return name.partition("/")[0]
