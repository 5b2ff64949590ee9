"""Finds the values of a graph's symbols from the tensors of a call, and remembers them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ostinato.ir.sizes import symbols_of
from ostinato.ir.specialise import Signature, Unfit

_MAX_REMEMBERED = 4096


@dataclass(frozen=True, eq=False, slots=True)
class Sizes:
    """A value for each symbol. Equal values are usually the same object."""

    bindings: dict[str, int]


class Sizer:
    """Gives the `Sizes` of tensors, or raises `Unfit` if they do not suit its signature.

    Other guards check the tensors whose types have no symbols.
    """

    def __init__(self, signature: Signature, example: Mapping[str, int] | None = None) -> None:
        self.signature = signature
        self._varying = [
            index
            for index, type_ in enumerate(signature.types)
            if any(map(symbols_of, (*type_.sizes, *type_.strides)))
        ]
        self._names = sorted({n for t in signature.types for s in t.sizes for n in symbols_of(s)})
        self._known: dict[Any, Sizes] = {}
        #: The sizes that it was recorded at, if known.
        self.example = example and Sizes({name: example[name] for name in self._names})

    def __call__(self, *tensors: Tensor) -> Sizes:
        key = tuple([(tensors[at].shape, tensors[at].stride()) for at in self._varying])
        return self._known.get(key) or self._learn(key, tensors)

    def objection(self, tensors: Sequence[Tensor]) -> str:
        """Return in one line why the tensors do not suit the signature, or ""."""
        try:
            self(*tensors)
        except Unfit as error:
            return str(error).replace("\n  ", ", at ")
        return ""

    def _learn(self, key: Any, tensors: tuple[Tensor, ...]) -> Sizes:
        found = self.signature.bind(tensors)
        self.signature.require_strides(tensors, found)
        if len(self._known) >= _MAX_REMEMBERED:
            self._known.clear()
        sizes = self._known[key] = Sizes({name: found[name] for name in self._names})
        return sizes
