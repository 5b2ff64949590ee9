"""Gives a trace the tensors of each dynamically quantised layer, in place of its packed object."""

from typing import Any

import torch
from torch import Tensor

from ostinato._torch import opaque
from ostinato._torch import recording as private
from ostinato.ir.quantised import Layer, linear_dynamic, unpacked
from ostinato.ir.weights import mark_frozen

quantized = torch.ops.quantized

#: By each of torch's operators, whether it ends with a ReLU.
_RECTIFIES = {
    form: op is quantized.linear_relu_dynamic
    for op in (quantized.linear_dynamic, quantized.linear_relu_dynamic)
    for form in (op, op.default)
}


class QuantisedLayers:
    """The layers that one traced call has met, each taken apart once."""

    def __init__(self) -> None:
        # The object is kept so that no other gets its identity.
        self._layers: dict[int, tuple[Any, Layer | None]] = {}

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the result of `func` if it is such a layer, and otherwise `NotImplemented`."""
        if not any(func is op for op in _RECTIFIES) or len(args) < 2:
            return NotImplemented
        x, packed, reduces_range = (*args, kwargs.get("reduce_range"))[:3]
        if not reduces_range or not (layer := self._layer(packed)):
            return NotImplemented
        lift = torch.ops.aten.lift_fresh
        y: Tensor = linear_dynamic(x, *(None if part is None else lift(part) for part in layer))
        return y.relu() if _RECTIFIES[func] else y

    def _layer(self, packed: Any) -> Layer | None:
        identity = opaque.script_identity(packed)
        if identity not in self._layers:
            with private.unseen():
                layer = unpacked(packed)
                if layer and layer.bias is not None:
                    layer = layer._replace(bias=mark_frozen(layer.bias.detach().clone()))
            self._layers[identity] = packed, layer
        return self._layers[identity][1]
