"""Converts digital models to analog ones and back.

Conversion changes the class of each layer in place, so parameters, hooks and shared modules keep
their identity. `plan_conversion` validates all layers before `convert_layers` changes any.
"""

import copy
import functools
import warnings
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ohmtorch.crossbar.computed_weights import materialize_computed_parameters
from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.matrices import get_parameter_matrix, write_parameters
from ohmtorch.crossbar.plan import Plan
from ohmtorch.crossbar.scaling import warn_of_clipping
from ohmtorch.crossbar.weight_layout import WeightLayout
from ohmtorch.errors import ArgumentError, ConfigError, ModuleError, OhmtorchWarning
from ohmtorch.nn.bypass import unwrap_module, wrap_audited_modules
from ohmtorch.nn.class_mapping import get_analog_class, get_digital_class
from ohmtorch.nn.copying import copy_model
from ohmtorch.nn.instance_forward import change_class, get_execution_device
from ohmtorch.nn.layer import AnalogLayer
from ohmtorch.nn.model import AnalogLayerBase, AnalogSequential, add_model_methods, has_crossbar
from ohmtorch.nn.projections import MultiProjectionModule, Projection
from ohmtorch.nn.rebuild import check_rebuild
from ohmtorch.nn.selection import find_digital_adapters, find_named_modules
from ohmtorch.optim.hooks import untrack_parameters
from ohmtorch.optim.ties import find_tied_parameters, mark_tied_layers

#: Modules whose multidimensional parameters are not used in matrix products.
_CLASSES_WITHOUT_MATRICES = (nn.LayerNorm, nn.RMSNorm, Crossbar)

#: Maps (module name, layer name, module) to a config, or to None to skip the layer. The two names
#: differ for the projections of an attention or recurrent module.
type ConfigSelector = Callable[[str, str, nn.Module], RPUConfig | None]


class PlannedLayer(NamedTuple):
    """A layer that is going to get a new crossbar, with the validated plan of that crossbar."""

    name: str
    layer: nn.Module
    plan: Plan


class ConversionPlan(NamedTuple):
    """The changes that `convert_layers` makes.

    Attributes:
        layers: The layers that get a new crossbar.
        modules: Each module whose class changes, with its new projections by name.
        digital_names: The names of the matrices that have no analog form.
    """

    layers: list[PlannedLayer]
    modules: dict[nn.Module, dict[str, Projection]]
    digital_names: list[str]


class _ConvertibleModule(NamedTuple):
    name: str
    module: nn.Module
    #: Empty if the module is itself the layer.
    projections: dict[str, Projection]


def convert_to_analog(
    module: nn.Module,
    rpu_config: RPUConfig,
    *,
    specific_rpu_config_fun: Callable[[str, nn.Module, RPUConfig], RPUConfig] | None = None,
    exclude_modules: Iterable[str] | None = None,
    inplace: bool = False,
) -> Any:
    """Return a model whose linear, convolutional, attention and recurrent layers are analog.

    Shared modules, tied weights, hooks, `requires_grad` flags, the training mode, the dtype and
    the device are preserved. Layers that are already analog move to the new config. A warning
    names each matrix that stays digital. PEFT's adapters, such as LoRA's, stay digital too.

    If the config leaves `mapping.weight_scaling_omega` unset, conversion selects the scaling.
    Under an inference config, the weights of each output fill the conductance range. On pulsed
    devices, weights beyond the nominal bounds are scaled into them. If the scaling is set and
    leaves weights beyond those bounds, they are clipped, and a warning names the layer.

    Args:
        module: The model, or a single layer.
        rpu_config: The hardware. Each layer keeps its own copy.
        specific_rpu_config_fun: A function that returns the config of one module. It receives the
            module's name, the module, and a copy of `rpu_config` that it may modify.
        exclude_modules: The modules that stay digital, with all their submodules. Each item is a
            name, or a glob pattern such as `"*.mlp.*"`, in which `*` also matches dots.
        inplace: Whether to convert `module` itself instead of a deep copy.

    Returns:
        The converted model, which has the methods of `AnalogLayerBase`.

    Raises:
        ArgumentError: If the config of a layer is not an `RPUConfig`.
        ConfigError: If a config cannot be simulated for its layer. No layer is converted then.
        ModuleError: If an item of `exclude_modules` matches no module, or an analog layer cannot
            move to its new config.

    Example:
        >>> digital = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 2))
        >>> config = ohmtorch.InferenceRPUConfig()
        >>> model = ohmtorch.convert_to_analog(digital, config, exclude_modules=["1"])
        >>> [type(layer).__name__ for layer in model]
        ['AnalogLinear', 'Linear']
    """
    model = module if inplace else copy_model(module)
    excluded_modules = find_named_modules(model, exclude_modules) | find_digital_adapters(model)

    @functools.cache  # the projections of one module share a config
    def get_module_config(module_name: str, submodule: nn.Module) -> RPUConfig:
        config = rpu_config
        if specific_rpu_config_fun:
            config = specific_rpu_config_fun(module_name, submodule, copy.deepcopy(rpu_config))
        if not isinstance(config, RPUConfig):
            raise ArgumentError(
                f"rpu_config should be an RPUConfig, such as SingleRPUConfig(), got {config!r}"
            )
        return config

    digital_names, clipped_names = convert_layers(
        model,
        lambda module_name, _, submodule: get_module_config(module_name, submodule),
        excluded_modules,
        picks_scaling=True,
    )
    warn_of_digital_matrices(digital_names)
    warn_of_clipping(clipped_names)
    return model


def warn_of_digital_matrices(names: list[str]) -> None:
    """Warn that conversion has no analog form for these matrices, if there are any."""
    if names:
        warnings.warn(f"these stay digital: {', '.join(names)}", OhmtorchWarning, stacklevel=3)


def plan_conversion(
    model: nn.Module, select_config: ConfigSelector, excluded_modules: Container[nn.Module] = ()
) -> ConversionPlan:
    """Validate the config of each convertible layer, without changing `model`."""
    convertible_modules, digital_names = _find_convertible_modules(model, excluded_modules)
    conversion = ConversionPlan(layers=[], modules={}, digital_names=digital_names)
    tied_parameter_ids = find_tied_parameters(model)
    for module_name, module, projections in convertible_modules:
        layers: Mapping[str, nn.Module] = projections if projections else {"": module}
        for projection_name, layer in layers.items():
            layer_name = ".".join(filter(None, [module_name, projection_name]))
            config = select_config(module_name, layer_name, module)
            if config is None:
                continue
            display_name = layer_name or "the model"
            try:
                plan = Plan(config, _get_weight_layout(layer))
                if has_crossbar(layer):
                    check_rebuild(layer, plan, tied_parameter_ids)
            except (ConfigError, ModuleError) as error:
                raise type(error)(f"{display_name}: {error}") from None
            conversion.layers.append(PlannedLayer(display_name, layer, plan))
            conversion.modules[module] = projections
    return conversion


def convert_layers(
    model: nn.Module,
    select_config: ConfigSelector,
    excluded_modules: Container[nn.Module] = (),
    picks_scaling: bool = False,
) -> tuple[list[str], list[str]]:
    """Convert `model` in place.

    Args:
        model: The model, or a single layer.
        select_config: Returns the config of each layer.
        excluded_modules: The modules to skip.
        picks_scaling: Whether to select a weight scaling where a config leaves it unset.

    Returns:
        The names of the matrices that stay digital, and of the layers whose weights were clipped.
    """
    conversion = plan_conversion(model, select_config, excluded_modules)
    for module in model.modules():
        unwrap_module(module)
    for module, projections in conversion.modules.items():
        change_class(module, get_analog_class(type(module)))
        for projection_name, projection in projections.items():
            module.add_module(projection_name, projection.train(module.training))
    clipped_names = []
    for layer_index, (name, layer, plan) in enumerate(conversion.layers):
        is_clipped = _attach_crossbar(layer, layer_index, plan, picks_scaling)
        if is_clipped:
            clipped_names.append(name)
    mark_tied_layers(model)
    _disable_encoder_fast_paths(model)
    add_model_methods(model)
    wrap_audited_modules(model)
    return conversion.digital_names, clipped_names


def _find_convertible_modules(
    model: nn.Module, excluded_modules: Container[nn.Module]
) -> tuple[list[_ConvertibleModule], list[str]]:
    """Return the modules to convert, and the names of the matrices that stay digital."""
    convertible_modules = []
    digital_names = []
    # PyTorch's attention uses `out_proj.weight` directly, so it stays digital if its parent does.
    digital_output_projections: set[nn.Module] = set()
    for name, module in model.named_modules():
        # The projections of a converted `MultiProjectionModule` are visited as its children.
        if isinstance(module, (MultiProjectionModule, *_CLASSES_WITHOUT_MATRICES)):
            continue
        if module in excluded_modules:
            continue
        if isinstance(module, AnalogLayer):  # its weight may be pruned or parametrised
            convertible_modules.append(_ConvertibleModule(name, module, {}))
            continue

        parameters = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        analog_class = None
        if module not in digital_output_projections:
            analog_class = get_analog_class(type(module))
        descriptions = {}
        if analog_class is not None and issubclass(analog_class, MultiProjectionModule):
            descriptions = analog_class.describe_projections(module)
        weight_names = {names.weight for names in descriptions.values()} or {"weight"}
        is_convertible = (
            analog_class is not None
            and weight_names <= parameters.keys()
            and not any(map(nn.parameter.is_lazy, parameters.values()))
        )
        if is_convertible:
            projections = {
                projection_name: Projection.from_parameters(
                    parameters[names.weight], parameters.get(names.bias)
                )
                for projection_name, names in descriptions.items()
            }
            convertible_modules.append(_ConvertibleModule(name, module, projections))
        elif isinstance(module, nn.MultiheadAttention):
            digital_output_projections.add(module.out_proj)

        for parameter_name, parameter in parameters.items():
            if is_convertible and (parameter_name in weight_names or "bias" in parameter_name):
                continue
            if nn.parameter.is_lazy(parameter) or parameter.dim() > 1:
                matrix_name = f"{name}.{parameter_name}".lstrip(".").removesuffix(".weight")
                digital_names.append(f"{matrix_name} ({type(module).__name__})")
    return convertible_modules, digital_names


def _get_weight_layout(layer: Any) -> WeightLayout:
    """Return the layout of an analog layer, or the one that a digital layer is going to have."""
    if has_crossbar(layer):
        return layer.analog_module.weight_layout
    return get_analog_class(type(layer)).get_weight_layout(layer)


def _disable_encoder_fast_paths(model: nn.Module) -> None:
    """Disable the fused paths of PyTorch's encoders, which use the layers' weights directly."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


@torch.no_grad()
def _attach_crossbar(layer: Any, layer_index: int, plan: Plan, picks_scaling: bool) -> bool:
    """Give `layer` a new crossbar, and return whether scaled weights exceed the nominal bounds."""
    if has_crossbar(layer):
        return layer.rebuild(plan.config, picks_scaling)
    is_clipped = layer.attach_planned(plan, layer_index, picks_scaling)
    if not layer.weight.requires_grad:
        layer.analog_module.requires_grad_(False)
    if (device := get_execution_device(layer)) is not None:
        layer.analog_module.to(device)
    return is_clipped


@torch.no_grad()
def convert_to_digital(module: nn.Module, realistic: bool = False, *, inplace: bool = False) -> Any:
    """Return a model of plain PyTorch layers with the effective weights of evaluation mode.

    The effective weights include programming, drift and drift compensation. Where they differ from
    a layer's `weight`, that weight is untied and its pruning is made permanent. Parametrisations
    are removed.

    Args:
        module: The analog model, or a single layer.
        realistic: Whether to estimate the weights from noisy forward passes, as
            `Tile.read_weights` does.
        inplace: Whether to convert `module` itself instead of a deep copy.

    Returns:
        The digital model. Each converted layer has its original class again.

    Example:
        >>> layer = ohmtorch.AnalogLinear(3, 2, rpu_config=ohmtorch.FloatingPointRPUConfig())
        >>> ohmtorch.convert_to_digital(layer)
        Linear(in_features=3, out_features=2, bias=True)
    """
    model = module if inplace else copy_model(module)
    tied_parameter_ids = find_tied_parameters(model)
    for layer in list(AnalogLayerBase.analog_layers(model)):
        _store_effective_weights(layer, realistic, tied_parameter_ids)
        untrack_parameters(layer)
        del layer.analog_module
        vars(layer).pop("_tile_attributes", None)
    for submodule in list(model.modules()):
        _restore_digital_class(submodule)
    return model


def _store_effective_weights(
    layer: AnalogLayer, realistic: bool, tied_parameter_ids: Container[int]
) -> None:
    """Write the matrix that evaluation mode applies into the parameters of `layer`."""
    crossbar = layer.get_synced_crossbar()
    effective_matrix = layer.compute_evaluated_weights()
    if realistic:
        estimate, bias = layer.get_whole_tile().read_weights(apply_weight_scaling=True)
        if crossbar.plan.has_bias_column and bias is not None:
            estimate = torch.column_stack([estimate, bias])
        effective_matrix = estimate.to(effective_matrix)
    parameter_matrix = get_parameter_matrix(crossbar, layer.weight, layer.bias).to(effective_matrix)
    is_changed = not effective_matrix.allclose(parameter_matrix, rtol=1e-6, atol=0)
    if is_changed or "parametrizations" in layer._modules:
        materialize_computed_parameters(layer)
    if is_changed:
        if id(layer.weight) in tied_parameter_ids:
            layer.weight = copy.deepcopy(layer.weight)
        write_parameters(crossbar, effective_matrix, layer.weight, layer.bias)


def _restore_digital_class(module: nn.Module) -> None:
    """Undo the changes that conversion made to the class and the attributes of `module`."""
    unwrap_module(module)
    if isinstance(module, MultiProjectionModule):
        for projection_name, names in module.describe_projections().items():
            projection = module.get_projection(projection_name)
            delattr(module, projection_name)
            setattr(module, names.weight, projection.weight)
    if isinstance(module, AnalogLayer | MultiProjectionModule):
        change_class(module, get_digital_class(type(module)))
    elif type(module) is AnalogSequential:
        module.__class__ = nn.Sequential  # type: ignore[assignment]
    for name, value in list(vars(module).items()):  # the attributes of `add_model_methods`
        if isinstance(value, functools.partial) and name in vars(AnalogLayerBase):
            delattr(module, name)
