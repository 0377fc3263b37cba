"""Run scripts written for aihwkit: after `install()`, its import paths resolve to ohmtorch."""

import importlib
import importlib.abc
import importlib.machinery
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

#: A directory whose `aihwkit.py` calls `install`. On the module search path of a child process,
#: it makes that process use ohmtorch too.
CHILD_PROCESS_SEARCH_PATH = str(Path(__file__).with_name("children"))
#: Maps a pattern for the dotted paths of an unsupported part of aihwkit to the error's explanation.
_UNSUPPORTED_PATHS = {
    r"\.cloud|Cloud(Runner|Job)|runners\.(i_)?cloud": (
        "IBM's cloud client is not supported; run the experiment locally, with LocalRunner or "
        "InferenceLocalRunner"
    ),
    r"low_precision|quantiz(ed|ation)|Quant(ized|ization|Config|Linear|Conv)|ParameterQuant": (
        "aihwkit's digital quantisation library is not supported; quantise digital layers with "
        "torchao or Brevitas, and analog weights with modifier.quantization_type"
    ),
}


def _reject_unsupported_path(path: str) -> None:
    for pattern, explanation in _UNSUPPORTED_PATHS.items():
        if re.search(pattern, path):
            raise ImportError(f"ohmtorch does not provide {path}: {explanation}")


def _is_aihwkit_module(module_name: str) -> bool:
    return module_name.partition(".")[0] == "aihwkit"


class _AihwkitImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Creates the modules that `names.MODULES` lists.

    `names` is imported on first use, because importing it extends ohmtorch's classes.
    """

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not _is_aihwkit_module(fullname):
            return None
        from ohmtorch.compat.names import MODULES

        if fullname not in MODULES:
            _reject_unsupported_path(fullname)
            raise ModuleNotFoundError(f"ohmtorch does not provide {fullname}", name=fullname)
        return importlib.machinery.ModuleSpec(fullname, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        from ohmtorch.compat.names import MODULES, collect_exports

        def import_submodule(name: str) -> ModuleType:
            path = f"{module.__name__}.{name}"
            if path in MODULES:
                return importlib.import_module(path)
            _reject_unsupported_path(path)
            raise AttributeError(f"ohmtorch does not provide {path}")

        exports = collect_exports(module.__name__)
        vars(module).update(exports, __all__=list(exports), __getattr__=import_submodule)


_IMPORTER = _AihwkitImporter()


def install() -> None:
    """Make `import aihwkit...` resolve to ohmtorch, whether or not aihwkit is installed.

    This affects the current process and those that it starts with `multiprocessing`. Modules of
    aihwkit that are already imported are removed from `sys.modules`. A second call has no effect.

    The first `import aihwkit` afterwards adds aihwkit's members and constructor arguments to
    ohmtorch's classes. Calls that work without it keep their results.

    Example:
        >>> ohmtorch.compat.install()  # doctest: +SKIP
        >>> from aihwkit.nn import AnalogLinear  # doctest: +SKIP
        >>> AnalogLinear is ohmtorch.AnalogLinear  # doctest: +SKIP
        True
    """
    if _IMPORTER in sys.meta_path:
        return
    sys.meta_path.insert(0, _IMPORTER)
    sys.path.insert(
        1, CHILD_PROCESS_SEARCH_PATH
    )  # multiprocessing passes sys.path to its child processes
    for module_name in list(sys.modules):
        if _is_aihwkit_module(module_name):
            del sys.modules[module_name]
