"""The `ohmtorch` command, with the subcommands `demo`, `run` and `fit`."""

import argparse
import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

import ohmtorch

_PLOT_SUFFIXES = (".png", ".pdf", ".svg")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line in `arguments`, by default `sys.argv[1:]`."""
    parser = argparse.ArgumentParser(prog="ohmtorch", description=ohmtorch.__doc__)
    parser.add_argument("--version", action="version", version=ohmtorch.__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    demo_parser = subparsers.add_parser(
        "demo", help="train digitally, with pulsed SGD and with TTv2"
    )
    _add_demo_arguments(demo_parser)
    run_parser = subparsers.add_parser(
        "run",
        help="run a script or module that imports aihwkit",
        usage="ohmtorch run (SCRIPT | -m MODULE) [ARGUMENTS ...]",
    )
    _add_run_arguments(run_parser)
    fit_parser = subparsers.add_parser("fit", help="fit device models to measured pulse responses")
    _add_fit_arguments(fit_parser)

    options = parser.parse_args(arguments)
    if options.command == "run":
        if not (options.is_module or Path(options.target).exists()):
            run_parser.error(f"no such script: {options.target}")
        # Outside the `try` below, so that an exception in the user's script keeps its traceback.
        _run_script(options.target, options.arguments, options.is_module)
        return
    try:
        if options.command == "demo":
            _run_demo(options)
        else:
            _run_fit(options)
    except (ohmtorch.OhmtorchError, OSError) as error:
        sys.exit(f"ohmtorch {options.command}: {error}")


def _add_demo_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        type=Path,
        metavar="DIRECTORY",
        help="the four idx files of the full Fashion-MNIST; default: the bundled sample",
    )
    parser.add_argument(
        "--epochs", type=int, help="default: as many as take about a minute on two cores"
    )
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--plot", type=Path, default=Path("ohmtorch-demo.png"), help="default: %(default)s"
    )


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module by name")
    parser.add_argument("target", metavar="SCRIPT")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGUMENTS")


def _add_fit_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, help="a CSV or xlsx file, with columns such as pulse,conductance"
    )
    parser.add_argument(
        "--law", action="append", help="fit only this device model; may be repeated"
    )
    parser.add_argument(
        "--span",
        type=float,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="the conductances that map to the weights -1 and 1",
    )
    parser.add_argument(
        "--config", type=Path, help="default: FILE-fit.json in the current directory"
    )
    parser.add_argument("--plot", type=Path, help="default: FILE-fit.png in the current directory")


def _run_demo(options: argparse.Namespace) -> None:
    from ohmtorch.demo.report import run_demo  # Matplotlib is slow to import.

    run_demo(
        data_directory=options.data,
        epochs=options.epochs,
        device=options.device,
        seed=options.seed,
        plot_path=options.plot,
    )


def _run_fit(options: argparse.Namespace) -> None:
    config_path = options.config or Path(f"{options.file.stem}-fit.json")
    plot_path = options.plot or Path(f"{options.file.stem}-fit.png")
    paths = (options.file, config_path, plot_path)
    if len({path.resolve() for path in paths}) < len(paths):
        raise ohmtorch.ArgumentError(
            "the data file, --config and --plot need three different paths, "
            f"got {options.file}, {config_path} and {plot_path}"
        )
    if plot_path.suffix.lower() not in _PLOT_SUFFIXES:
        raise ohmtorch.ArgumentError(f"--plot must be a .png, .pdf or .svg file, got {plot_path}")
    fit = ohmtorch.fit_device(options.file, options.law, options.span)
    print(fit)
    config_path.write_text(fit.config().to_json() + "\n", encoding="utf-8")
    fit.plot(plot_path)
    print(f"\nplot: {plot_path}\nconfig = ohmtorch.load_config({str(config_path)!r})")


def _run_script(target: str, arguments: list[str], is_module: bool) -> None:
    """Run a script or a module as `python` would, with `aihwkit` resolving to ohmtorch."""
    sys.argv = [target, *arguments]
    sys.path[0] = str(Path.cwd() if is_module else Path(target).resolve().parent)
    ohmtorch.compat.install()
    # Child processes find the `aihwkit` shim through PYTHONPATH.
    search_paths = [ohmtorch.compat.CHILD_PROCESS_SEARCH_PATH, os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(path for path in search_paths if path)
    if is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(target, run_name="__main__")
