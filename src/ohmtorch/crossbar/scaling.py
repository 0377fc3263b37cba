"""The weight scaling that conversion picks where the user has set none."""

import copy
import math
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from ohmtorch.algorithms.operands import WeightTarget
from ohmtorch.config.base import iterate_settings
from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.crossbar.plan import Plan
from ohmtorch.errors import OhmtorchWarning
from ohmtorch.hwa.clipping import WeightRemapType
from ohmtorch.layout.tiling import Axis, Tiling
from ohmtorch.tracing.operands import Operands

#: Beside the `_dtod` fields, these cause device-to-device variation of the bounds.
_VARIATION_FIELDS = "corrupt_devices_prob", "reference_std"
_OUT_OF_RANGE_WEIGHT = 1e30
#: The relative excess over a bound that is not counted as clipping. It covers float32 rounding.
_BOUND_TOLERANCE = 1e-5


class WeightScaling(NamedTuple):
    """The rule that sets the mapping scales."""

    #: The largest stored weight magnitude after scaling. 0 disables scaling.
    omega: float
    #: One scale for each output, instead of one for each tile.
    is_per_output: bool


def get_configured_scaling(config: RPUConfig) -> WeightScaling:
    """Return the scaling that `config.mapping` states."""
    mapping = config.mapping
    return WeightScaling(mapping.weight_scaling_omega, mapping.weight_scaling_columnwise)


def is_scaling_unset(config: RPUConfig) -> bool:
    """Return whether the config leaves `mapping.weight_scaling_omega` to conversion."""
    mapping = config.mapping
    return not (mapping.weight_scaling_omega or mapping.is_assigned("weight_scaling_omega"))


def requests_scaling(config: RPUConfig) -> bool:
    """Return whether the config asks for scales per output, and leaves their size unset."""
    return config.mapping.weight_scaling_columnwise and is_scaling_unset(config)


def pick_inference_scaling(config: RPUConfig) -> WeightScaling | None:
    """Return the scaling that fills the conductance range, or None if the config sets a range.

    A fixed clip value or a modifier with an absolute range is in units of stored weights, so it
    sets a weight range too. Scales that depend on the weights would change its meaning.
    """
    if not is_scaling_unset(config):
        return None
    remap = config.remap
    modifier = config.modifier
    mapping = config.mapping
    if remap.type is not WeightRemapType.NONE:
        is_per_output = remap.type is WeightRemapType.CHANNELWISE_SYMMETRIC
        return WeightScaling(remap.remapped_wmax, is_per_output)
    has_absolute_modifier = (
        not modifier.rel_to_actual_wmax or modifier.get_rounding_name() == "DOREFA"
    )
    if config.clip.fixed_value > 0 or has_absolute_modifier:
        return None
    is_unset = not mapping.is_assigned("weight_scaling_columnwise")
    return WeightScaling(omega=1.0, is_per_output=is_unset or mapping.weight_scaling_columnwise)


def compute_bound_ratios(plan: Plan, matrix: Tensor) -> Tensor:
    """Return each row's largest ratio of a weight to the devices' nominal bound, on each tile.

    Returns:
        A (column tiles, rows) tensor. A ratio above 1 is clipped, and is infinite where the
        devices cannot hold the weight's sign. Ratios within the bounds are 1.
    """
    lower_bound, upper_bound = compute_nominal_bounds(plan.config)
    weights = matrix.detach().float().nan_to_num(0, 0, 0)
    bounds = torch.where(weights < 0, max(-lower_bound, 0.0), max(upper_bound, 0.0))
    ratios = (weights.abs() / bounds).where(weights != 0, 0)
    if plan.has_bias_column and _has_perfect_bias(plan.config):
        ratios[:, -1] = 0
    ratios = plan.tiling.columns.amax(ratios, 1).T
    return ratios.where(ratios > 1 + _BOUND_TOLERANCE, 1.0)


def compute_fitting_scales(plan: Plan, matrix: Tensor) -> Tensor:
    """Return the smallest mapping scales ≥ 1 that bring `matrix` within the nominal bounds."""
    scales = compute_bound_ratios(plan, matrix)
    scales = scales.where(scales < math.inf, 1.0)
    if plan.config.mapping.weight_scaling_columnwise:
        return scales
    rows = plan.tiling.rows
    return rows.expand_tiles(rows.amax(scales, 1), 1)


def warn_of_clipping(layer_names: list[str]) -> None:
    """Warn that the configured scaling left weights of these layers beyond the nominal bounds."""
    if layer_names:
        warnings.warn(
            f"the devices' bounds clipped weights of {', '.join(layer_names)}; "
            "leave mapping.weight_scaling_omega unset, or set it to a value within the bounds",
            OhmtorchWarning,
            stacklevel=3,
        )


def _has_perfect_bias(config: RPUConfig) -> bool:
    device_settings = iterate_settings(config.device)
    return any(getattr(settings, "perfect_bias", False) for _, settings in device_settings)


def compute_nominal_bounds(config: RPUConfig) -> tuple[float, float]:
    """Return the weight range of a cell without device-to-device variation.

    The range of a compound depends on how it splits a weight, so two such cells are written with
    weights far out of range, and read back.
    """
    nominal = copy.copy(config)
    vars(nominal)["device"] = copy.deepcopy(config.device)
    for _, settings in iterate_settings(nominal.device):
        fields = vars(settings)
        for name in fields:
            if name.endswith("_dtod") or name in _VARIATION_FIELDS:
                fields[name] = 0.0
    tiling = Tiling(Axis((0, 1)), Axis((0, 2)))
    algorithm = nominal.build_algorithm(tiling, bias_column=False)
    cpu = torch.device("cpu")
    # Tensors in float64 select the reference back end, so no kernel is compiled.
    state = {
        name: value.double() if value.is_floating_point() else value
        for name, (_, value) in algorithm.draw_state(seed=0).items()
    }
    target = _OUT_OF_RANGE_WEIGHT * torch.tensor([[-1, 1]], dtype=torch.float64, device=cpu)
    operands = Operands(state | tiling.get_edges(cpu), WeightTarget(target))
    algorithm.set_weights(operands)
    lower_bound, upper_bound = algorithm.get_persistent_weights(operands).flatten().tolist()
    return lower_bound, upper_bound
