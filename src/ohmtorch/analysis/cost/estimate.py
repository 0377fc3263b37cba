"""Estimates the energy, latency and area of one call of a model."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ohmtorch.analysis.cost.ledger import LayerCost
from ohmtorch.analysis.cost.meter import Meter
from ohmtorch.analysis.cost.technology import Technology
from ohmtorch.analysis.table import Table, TableRow
from ohmtorch.analysis.watching import run_batch
from ohmtorch.errors import ArgumentError, ModuleError, OhmtorchWarning
from ohmtorch.nn.model import AnalogLayerBase, unwrap_model


class Cost(Table):
    """The result of `cost`: a table with one row for each analog layer, and a last row "total".

    The columns are "layer", "energy (pJ)", "latency (ns)", "area (µm²)" and the event counts
    "reads", "repeats", "dac_conversions", "adc_conversions", "pulses" and "digital_operations".
    All values are for the entire batch.

    Args:
        layers: The cost of each analog layer, by name.

    Attributes:
        layers: A `LayerCost` for each analog layer, by name. It has the dicts `events`, `energy`
            ("array", "dac", "adc", "pulses", "digital") and `latency` ("forward", "backward",
            "update"), and the number `area`.
        total: The sum of `layers`.
        energy: The total energy, in pJ.
        latency: The total latency, in ns.
        area: The total area, in µm².

    Example:
        >>> with ohmtorch.use_backend("torch"):
        ...     result = ohmtorch.cost(ohmtorch.AnalogLinear(4, 3), torch.rand(5, 4))
        >>> list(result.total.energy)
        ['array', 'dac', 'adc', 'pulses', 'digital']
        >>> result.energy == sum(result.total.energy.values())
        True
    """

    def __init__(self, layers: dict[str, LayerCost]) -> None:
        self.layers = layers
        self.total = sum(layers.values(), LayerCost())
        self.energy = sum(self.total.energy.values())
        self.latency = sum(self.total.latency.values())
        self.area = self.total.area
        rows = [_build_row(name, layer_cost) for name, layer_cost in layers.items()]
        super().__init__([*rows, _build_row("total", self.total)])


def _build_row(name: str, layer_cost: LayerCost) -> TableRow:
    return {
        "layer": name or "-",
        "energy (pJ)": sum(layer_cost.energy.values()),
        "latency (ns)": sum(layer_cost.latency.values()),
        "area (µm²)": layer_cost.area,
        **layer_cost.events,
    }


def cost(
    model: nn.Module,
    example: object,
    technology: Technology | None = None,
    *,
    loss: Callable[[Any], Tensor] | None = None,
    learning_rate: float = 0.1,
) -> Cost:
    """Estimate the energy, latency and area of a model's analog layers for one batch.

    A copy of the model is called once. The reads, conversions, pulses and digital operations of
    its crossbars are counted and multiplied by the costs in `technology`. The model and the state
    of PyTorch's generators are not modified. docs/cost.md lists what is counted and what is not.

    Args:
        model: A model with at least one analog layer.
        example: The input batch: a tensor, a list or tuple of positional arguments, a dict of
            keyword arguments, or a pair `(args, kwargs)`.
        technology: The cost of each event. The default is `Technology()`.
        loss: A function from the model's output to a scalar. If it is not None, the estimate is
            for one training step of plain SGD: the forward pass, the backward pass and the update.
            Otherwise it is for a forward pass in evaluation mode.
        learning_rate: The learning rate of that step, which determines the number of pulses.

    Returns:
        A `Cost` table with one row for each analog layer and one for the total.

    Raises:
        ArgumentError: If `technology` is not a `Technology`.
        ConfigError: If a DAC or an ADC has no finite resolution, and so no number of bits.
        ModuleError: If the model has no analog layers.

    Warns:
        OhmtorchWarning: If an analog layer receives no input. Only its area is counted.

    Example:
        >>> model = ohmtorch.AnalogLinear(4, 3, rpu_config=ohmtorch.InferenceRPUConfig())
        >>> with ohmtorch.use_backend("torch"):
        ...     result = ohmtorch.cost(model, torch.rand(5, 4))
        >>> result.total.events["adc_conversions"]  # 5 vectors × 3 outputs
        15
    """
    technology = technology or Technology()
    if not isinstance(technology, Technology):
        raise ArgumentError(f"technology should be a Technology, not {technology!r}")
    if isinstance(example, list | tuple):
        is_args_and_kwargs = len(example) == 2 and isinstance(example[1], dict)
        if not is_args_and_kwargs:
            example = example, {}
    is_training = loss is not None
    model = copy.deepcopy(unwrap_model(model)).train(is_training)
    layers = dict(AnalogLayerBase.named_analog_layers(model))
    if not layers:
        raise ModuleError("cost needs analog layers; call convert_to_analog first")

    cuda_devices = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    with torch.random.fork_rng(cuda_devices), torch.set_grad_enabled(is_training):
        meters = {name: Meter(layer, technology) for name, layer in layers.items()}
        model.zero_grad()
        output = run_batch(model, example)
        if loss is not None:
            loss(output).backward()
            torch.optim.SGD(model.parameters(), learning_rate).step()

    unused_names = [name for name, meter in meters.items() if not meter.forward_vector_count]
    if unused_names:
        message = (
            "these layers received no input, so only their area is counted: "
            f"{', '.join(unused_names)}"
        )
        warnings.warn(message, OhmtorchWarning, stacklevel=2)
    return Cost({name: meter.finalize_cost() for name, meter in meters.items()})
