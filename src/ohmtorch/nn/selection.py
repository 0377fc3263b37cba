"""Selects modules of a model: by name or glob pattern, and the adapters of PEFT."""

import fnmatch
from collections.abc import Collection, Iterable

from torch import nn

from ohmtorch.errors import ModuleError
from ohmtorch.nn.model import has_crossbar


def find_named_modules(
    model: nn.Module, patterns: Iterable[str] | None, argument_name: str = "exclude_modules"
) -> set[nn.Module]:
    """Return the modules that `patterns` select, with all their submodules.

    Args:
        model: The model whose module names are matched.
        patterns: Module names or glob patterns. A single string is one pattern.
        argument_name: The user's argument that holds `patterns`, for the error message.

    Raises:
        ModuleError: If a pattern matches no module.
    """
    if isinstance(patterns, str):
        patterns = [patterns]
    modules = dict(model.named_modules(remove_duplicate=False))
    matches = {pattern: _match_names(modules, pattern) for pattern in patterns or ()}
    if unmatched_patterns := [pattern for pattern, names in matches.items() if not names]:
        raise ModuleError(
            f"{argument_name} names {', '.join(unmatched_patterns)}, which the model lacks"
        )
    return {
        submodule
        for names in matches.values()
        for name in names
        for submodule in modules[name].modules()
    }


def _match_names(names: Collection[str], pattern: str) -> list[str]:
    # An exact name takes precedence, because a name may contain glob characters such as "[".
    if pattern in names:
        return [pattern]
    return [name for name in names if fnmatch.fnmatchcase(name, pattern)]


def find_digital_adapters(model: nn.Module) -> set[nn.Module]:
    """Return the digital modules that PEFT has added beside a layer, such as LoRA's matrices."""
    adapters: set[nn.Module] = set()
    for module in model.modules():
        children = dict(module.named_children())
        if "base_layer" not in children:
            continue
        for name in children.keys() & getattr(module, "adapter_layer_names", ()):
            adapters.update(children[name].modules())
    return {adapter for adapter in adapters if not has_crossbar(adapter)}
