"""A dynamically quantised linear layer as operators on plain tensors, which an archive can hold.

`ostinato::linear_dynamic` is torch's layer of that name, with its packed object taken apart into a
`Layer`. `ostinato::byte_product` is the product inside it, `(steps - zero) @ weight.T`, where
`steps` and `zero` are whole numbers from 0 to 127 held as floats. Its sums are exact, and are then
rounded once.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ostinato._torch.opaque import quantised_weight
from ostinato.ir.weights import is_frozen, mark_frozen

quantized = torch.ops.quantized

#: Activations take 7 bits, so that two products with a weight add up within 16.
STEPS = 127

_library = torch.library.Library("ostinato", "FRAGMENT")
_library.define(
    "linear_dynamic(Tensor x, Tensor weight, Tensor scales, Tensor? zeros, Tensor? bias) -> Tensor"
)
_library.define("byte_product(Tensor steps, Tensor zero, Tensor weight) -> Tensor")
linear_dynamic = torch.ops.ostinato.linear_dynamic.default
byte_product = torch.ops.ostinato.byte_product.default

#: By each frozen weight, the rest of its layer and torch's packed form of that.
_PACKED = WeakIdKeyDictionary()


class Layer(NamedTuple):
    """An int8 `weight`, with a scale and a zero point for each row or for all of them."""

    weight: Tensor
    scales: Tensor
    zeros: Tensor | None  # None if all are 0
    bias: Tensor | None


def unpacked(packed: Any) -> Layer | None:
    """Return frozen copies of a packed layer's parts, or None if its engine computes otherwise.

    The bias is the layer's own, which unlike the rest can be written.
    """
    weight, bias = quantized.linear_unpack(packed)
    if weight.dtype != torch.qint8 or not _takes_seven_bits(packed, weight.shape[1]):
        return None
    if weight.qscheme() == torch.per_tensor_affine:
        scales = torch.tensor([weight.q_scale()], dtype=torch.float32, device="cpu")
        zeros = torch.tensor([weight.q_zero_point()], device="cpu")
    else:
        scales, zeros = weight.q_per_channel_scales().float(), weight.q_per_channel_zero_points()
    return Layer(
        mark_frozen(weight.int_repr().contiguous()),
        mark_frozen(scales.clone()),
        mark_frozen(zeros.to(torch.int64, copy=True)) if zeros.any() else None,
        bias,
    )


def _takes_seven_bits(packed: Any, inner: int) -> bool:
    """Return whether the engine that packed the weight drops what only an eighth bit would hold."""
    if not inner:
        return False
    faint = torch.full((2, inner), 0.4 / STEPS, dtype=torch.float32, device="cpu")
    faint[0, 0] = 1
    outputs = [quantized.linear_dynamic(x, packed, True) for x in (faint, faint.floor())]
    return torch.equal(*outputs)


def _packed(layer: Layer) -> Any:
    """Return the layer as torch's kernel takes it. A frozen weight is packed only once."""
    weight, *rest = layer
    key = [None if part is None else part.detach().numpy().tobytes() for part in rest]
    known, packed = _PACKED.get(weight, (None, None))
    if known != key:
        bias = None if layer.bias is None else layer.bias.detach().clone()
        packed = quantized.linear_prepack(quantised_weight(*layer[:3]), bias)
        if not _takes_seven_bits(packed, weight.shape[1]):
            engine = torch.backends.quantized.engine
            raise RuntimeError(f"a traced int8 layer needs the x86 or fbgemm engine, not {engine}")
        if is_frozen(weight):
            _PACKED[weight] = key, packed
    return packed


def _linear_dynamic(x: Tensor, *parts: Any) -> Tensor:
    return quantized.linear_dynamic(x, _packed(Layer(*parts)), True)


def _byte_product(steps: Tensor, zero: Tensor, weight: Tensor) -> Tensor:
    return ((steps - zero).double() @ weight.double().t()).float()


def _fake(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


_library.impl("linear_dynamic", _linear_dynamic, "CPU")
_library.impl("byte_product", _byte_product, "CPU")
torch.library.register_fake(linear_dynamic, _fake, lib=_library)
