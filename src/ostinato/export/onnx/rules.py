"""The table of ostinato's own translations, which come before onnxscript's.

A rule takes a `Call` and then every argument of the operator by position. Tensors and varying
numbers arrive as typed ONNX values. It returns the results, which are then cast to their dtypes,
or `NotImplemented`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from ostinato.export.onnx.sizes import Sizes
from ostinato.export.onnx.values import onnx_sizes
from ostinato.ir.graph import Node, Type

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Call:
    """What a rule knows besides the arguments."""

    node: Node
    sizes: Sizes
    #: `require(condition, what)` makes the model fail unless every element is true, and
    #: returns a zero that is computed only then.
    require: Callable[[Any, str], Any]
    #: The dtype to compute in.
    dtype: torch.dtype

    @property
    def type(self) -> Type:
        """The type of the first result."""
        return next(value.type for value in self.node.results if value)

    def shape(self, sizes: Sequence[Any] | None = None) -> Any:
        """Return `sizes` as an ONNX value; by default those of the first result."""
        return self.sizes.shape(onnx_sizes(self.type) if sizes is None else sizes)


class Rule(NamedTuple):
    """A translation. Unless it `takes_complex`, it is skipped for complex numbers."""

    function: Callable[..., Any]
    takes_complex: bool


RULES: dict[str, Rule] = {}


def rule(names: str, takes_complex: bool = False) -> Callable[[F], F]:
    """Register a rule for every overload of the operators with these names."""

    def register(function: F) -> F:
        RULES.update(dict.fromkeys(names.split(), Rule(function, takes_complex)))
        return function

    return register
