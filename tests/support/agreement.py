"""What it means for a result to be eager's: the same but for rounding."""

import math

import torch

from ostinato.ir.graph import Type

SPECIAL = (math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0)
# Relative to the largest element, since a reordered sum errs by a share of its largest term.
# The 16-bit floats must be equal, unless they are excused.
ROUNDING = {torch.float64: 1e-11, torch.float32: 2e-5}


def twin(tensor):
    """Equal values in new memory, at the same place in a storage of the same size."""
    if Type.of(tensor).opaque:
        copy = tensor.detach().clone()
    else:
        storage, place = tensor.untyped_storage().clone(), tensor.storage_offset()
        copy = tensor.new_empty(0).detach().set_(storage, place, tensor.shape, tensor.stride())
        copy = copy.conj() if tensor.is_conj() else copy
    return copy.requires_grad_(tensor.requires_grad)


def with_special_values(tensor, seed=0):
    """A twin in which about one float in five is NaN, infinite, zero or one."""
    copy = twin(tensor)
    if copy.is_floating_point() and copy.layout == torch.strided:
        memory = copy.detach().as_strided((Type.of(copy).extent,), (1,))
        generator = torch.Generator().manual_seed(seed + hash(tuple(tensor.shape)) % 1000)
        picks = torch.randint(5 * len(SPECIAL), memory.shape, generator=generator)
        for pick, value in enumerate(SPECIAL):
            memory[picks == pick] = value
    return copy


def steps(tensor):
    """The strides that place elements."""
    return [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]


def sharing(tensors):
    """For each tensor that has memory, the first one with the same."""
    dense = [tensor for tensor in tensors if not Type.of(tensor).opaque and tensor.numel()]
    memories = [tensor.untyped_storage().data_ptr() for tensor in dense]
    return [memories.index(memory) for memory in memories]


def assert_agree(found, expected, what="the result", excused=None):
    """`excused()`, asked only if some elements differ, marks those that may."""
    if isinstance(expected, float | complex) and type(found) is type(expected):
        found, expected = torch.tensor(found), torch.tensor(expected)
    if not isinstance(expected, torch.Tensor):
        assert type(found) is type(expected) and found == expected, f"{what}: {found}, {expected}"
        return
    assert isinstance(found, torch.Tensor), f"{what} is {found!r}"
    kinds = [(t.dtype, t.shape, t.layout, t.device) for t in (found, expected)]
    assert kinds[0] == kinds[1], f"{what}: {kinds[0]} for {kinds[1]}"
    found, expected = (_plain(tensor) for tensor in (found, expected))
    if torch.equal(found, expected):
        return
    close = is_close(found, expected)
    if excused and not close.all():
        close |= excused()
    assert close.all(), (
        f"{what} differs in {int((~close).sum())} of {close.numel()} elements: "
        f"{found[~close][:3].tolist()} for {expected[~close][:3].tolist()}"
    )


def is_close(found, expected):
    """Element by element, in the dtype of `found`."""
    found, expected = _plain(found), _plain(expected)
    rounding = ROUNDING.get(found.dtype, 0)
    scale = max(1.0, expected.double().nan_to_num(0, 0, 0).abs().max().item())
    expected = expected.to(found.dtype)
    return torch.isclose(found, expected, rtol=0, atol=rounding * scale, equal_nan=True)


def _plain(tensor):
    with torch.inference_mode(tensor.is_inference()):
        tensor = tensor.detach().to_dense().resolve_conj()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
