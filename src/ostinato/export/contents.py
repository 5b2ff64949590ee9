"""All that a traced module holds, which is what an archive stores."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ostinato.export.program import Program

#: A "constant" is a buffer that `state_dict` leaves out.
ROLES = ("parameter", "buffer", "constant")


@dataclass(frozen=True, eq=False)
class Contents:
    """Tensors and submodules go by their dotted names; a tied tensor has several."""

    name: str
    programs: dict[str, Program]
    tensors: dict[str, tuple[str, Tensor]]
    #: Whether each submodule is in training mode; the module itself is "".
    modules: dict[str, bool]
    #: The mode that the programs assume of each submodule whose mode they read.
    modes: dict[str, bool] = field(default_factory=dict)
    #: What `rng=` was: None, "philox" or a `Philox`.
    rng: Any = None
