"""Private names for what only ATen can look into: sparse tensors and script objects."""

from typing import Any

import torch
from torch import Tensor

from ostinato._torch.recording import is_transformed, unseen

aten = torch.ops.aten

_BY_ROWS = (Tensor.crow_indices, Tensor.col_indices, Tensor.values)
_BY_COLUMNS = (Tensor.ccol_indices, Tensor.row_indices, Tensor.values)
_PARTS: dict[torch.layout, Any] = {
    torch.sparse_coo: (Tensor._indices, Tensor._values),
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), _BY_ROWS),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), _BY_COLUMNS),
}
#: The operators through which autograd looks at a sparse gradient before it stores it.
INSPECT_GRADIENT = (aten._indices.default, aten._values.default)

BAGS_BACKWARD = aten._embedding_bag_backward.default
_CLASSES = "__torch__.torch.classes."
# Objects in these namespaces are weights that were packed once, and that operators only read.
_PACKED = tuple(f"{_CLASSES}{name}." for name in ("quantized", "sparse", "xnnpack", "mkldnn"))
_NEVER_IMPLICIT = ("__init__", "__getstate__", "__setstate__", "__obj_flatten__")


def is_sparse(tensor: Tensor) -> bool:
    return tensor.layout in _PARTS and not is_transformed(tensor)


def parts_of(sparse: Tensor) -> list[Tensor]:
    """Return the dense tensors that hold the indices and the values of `sparse`."""
    with unseen(), torch.no_grad():
        return [part(sparse) for part in _PARTS[sparse.layout]]


def unchecked_coo(indices: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    """Return a sparse tensor over this very memory, whatever the indices hold."""
    options = {"dtype": values.dtype, "device": values.device, "layout": torch.sparse_coo}
    dims = indices.shape[0], values.dim() - 1
    with unseen():
        return aten._sparse_coo_tensor_with_dims_and_tensors(
            *dims, shape, indices, values, **options
        )


def composite_inside(op: Any, args: Any) -> tuple[Any, Any] | None:
    """Return the composite call that is all the work of `op`, if it shows dense work to compile."""
    if op is not BAGS_BACKWARD or len(args) != 11:  # The twelfth is a row to leave out.
        return None
    grad, indices, offsets, bags, sizes, _, rows, by_count, mode, is_sparse, weights = args
    with unseen():
        if not (is_sparse and indices.dtype == offsets.dtype and bags.shape == indices.shape):
            return None
    given = grad, indices, offsets, bags, sizes, rows, by_count, mode, weights
    return aten._embedding_bag_sparse_backward.default, given


def is_accumulating_gradient() -> bool:
    """Return whether autograd is running the node that stores a leaf's gradient."""
    node = torch._C._current_autograd_node()
    return node is not None and node.name().endswith("::AccumulateGrad")


def is_script_object(thing: Any) -> bool:
    """Return whether `thing` is an object of a C++ class that operators can take."""
    return type(thing) is torch.ScriptObject and _class_of(thing).startswith(_CLASSES)


def is_packed_weight(thing: Any) -> bool:
    return _class_of(thing).startswith(_PACKED)


def quantised_weight(integers: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    """Return a quantised tensor of these integers, with a scale for each row or for all."""
    zeros = torch.zeros_like(scales, dtype=torch.int64) if zeros is None else zeros
    if len(scales) == 1:
        return torch._make_per_tensor_quantized_tensor(integers, float(scales), int(zeros))
    return torch._make_per_channel_quantized_tensor(integers, scales.double(), zeros, 0)


def members_of(thing: Any) -> set[str]:
    """Return the names of the methods and properties through which Python can use the object."""
    names = {*thing._method_names(), *(each.name for each in thing._properties())}
    return names.difference(_NEVER_IMPLICIT)


def script_identity(thing: Any) -> int:
    """Return what all the Python wrappers of one script object share: by default, its address."""
    return hash(thing)


def _class_of(thing: Any) -> str:
    return str(thing._type().qualified_name())
