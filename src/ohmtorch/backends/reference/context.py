"""An `ElementContext` whose coordinates are index tensors, so kernel functions run on tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from ohmtorch.layout.tiling import Tiling
from ohmtorch.tracing.context import ElementContext, Field
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.ops import Quantity
from ohmtorch.tracing.random import RandomStream


class _PendingStore(NamedTuple):
    name: str
    condition: Quantity
    value: Quantity
    indices: tuple[Quantity, ...]


class TensorContext(ElementContext):
    """Stores and assignments take effect only in `commit_effects`."""

    def __init__(self, operands: Operands, device: torch.device, transposed: bool = False) -> None:
        super().__init__(operands, transposed)
        self.device = device
        self._stores: list[_PendingStore] = []

    def to_tensor(self, quantity: Quantity) -> Tensor:
        return torch.as_tensor(quantity, device=self.device)

    def load(self, name: str, *index: Quantity) -> Tensor:
        operand = self.operands[name]
        value = operand[index].clone() if isinstance(operand, Tensor) else self.to_tensor(operand)
        return value.long() if value.dtype == torch.int32 else value

    def store(self, name: str, index: tuple[Quantity, ...], value: Quantity) -> None:
        self._stores.append(_PendingStore(name, self.condition, value, index))

    def accumulate(self, name: str, value: Quantity) -> None:
        totals = self.operands[name][self.input_tile]
        totals.index_add_(0, self.output.flatten(), value.sum(0).flatten().to(totals.dtype))

    def load_field(self, field: Field) -> Tensor:
        # A copy, so that `+=` in a kernel function does not modify the operand.
        return self._get_field_view(field).clone()

    def get_bulk_stream(self, shape: tuple[int, ...], generator: torch.Generator) -> RandomStream:
        """Return a stream of tensors of this shape from `generator`."""
        return RandomStream(lambda: torch.randn(shape, generator=generator, device=self.device))

    def create_generator(self) -> torch.Generator:
        """Return a generator that is seeded with this launch's key."""
        key = int(self.compute_rng_key())
        # The CPU generator uses only the low 32 bits of its seed, so the high bits are mixed in.
        high_bits_hash = (key >> 32) * 0x9E3779B1 % 2**32
        return torch.Generator(self.device).manual_seed(key ^ high_bits_hash)

    def commit_effects(self, mask: Tensor) -> None:
        """Apply the pending stores and assignments where `mask` is true, and discard the rest."""
        for store in self._stores:
            tensors = map(self.to_tensor, (store.condition, store.value, *store.indices))
            store_mask, condition, value, *indices = torch.broadcast_tensors(mask, *tensors)
            store_mask = store_mask & condition
            operand = self.operands[store.name]
            selected_indices = tuple(index[store_mask] for index in indices)
            operand[selected_indices] = value[store_mask].to(operand.dtype)
        for field, value in self.assignments.items():
            view = self._get_field_view(field)
            view.copy_(torch.where(mask, value, view))
        self._stores = []
        self.assignments = {}

    def _get_field_view(self, field: Field) -> Tensor:
        name, component = field
        return self.operands[name] if component is None else self.operands[name][..., component]


def create_matrix_context(
    operands: Operands, tiling: Tiling, device: torch.device
) -> TensorContext:
    """Return a context for all cells of the matrix, at step 0."""
    ctx = TensorContext(operands, device)
    ctx.row = torch.arange(tiling.rows.size, device=device)[:, None]
    ctx.column = torch.arange(tiling.columns.size, device=device)[None, :]
    ctx.row_tile = tiling.rows.get_tile_indices(device)[:, None]
    ctx.column_tile = tiling.columns.get_tile_indices(device)[None, :]
    ctx.step = ctx.to_tensor(0)
    return ctx
