"""The type of the `cell` argument of the device hooks."""

from typing import TYPE_CHECKING, Protocol

from ohmtorch.tracing.ops import Quantity


class CellValues(Protocol):
    """The per-cell values of a pulsed device, as attributes.

    In `draw_cells` they are tensors of the weight matrix's shape, and the hook may assign new
    attributes. In `response`, `mean_step` and `step` they are tensors or traced scalars, depending
    on the back end, and include all attributes that `draw_cells` assigned.

    Attributes:
        max_bound: The upper bound of the cell's state.
        min_bound: The lower bound of the cell's state.
        dwmin_up: The size of an up step, before `response` scales it.
        dwmin_down: The size of a down step, before `response` scales it. Normally positive.
    """

    max_bound: Quantity
    min_bound: Quantity
    dwmin_up: Quantity
    dwmin_down: Quantity

    if TYPE_CHECKING:  # A device model may define any further attribute.

        def __getattribute__(self, name: str, /) -> Quantity: ...

        def __setattr__(self, name: str, value: Quantity, /) -> None: ...


class DriftingCell(Protocol):
    """The per-cell value that a drift model reads."""

    @property
    def drift_anchor(self) -> Quantity:
        """The weight at which the cell started to drift."""
