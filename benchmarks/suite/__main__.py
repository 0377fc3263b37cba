"""Times many kinds of work on ohmtorch, against aihwkit if available or else plain PyTorch.

python -m benchmarks.suite [--device cuda] [--peer PYTHON] [--json FILE] [PATTERN ...]
"""

import argparse
import importlib.util
import json
import shutil
import sys
from contextlib import closing
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.suite import report
from benchmarks.suite.worker import Worker, load_cases


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="such as 'device/*'")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--peer", metavar="PYTHON", help="an interpreter that has aihwkit")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--timeout", type=float, default=180, help="seconds for one case")
    parser.add_argument("--list", action="store_true", help="print the case names and exit")
    return parser


def select_cases(parser, patterns):
    """Return the names that match any of `patterns`. A pattern without a match is an error."""
    case_names = list(load_cases("ohmtorch"))
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in case_names):
            parser.error(f"no case matches {pattern!r}; see --list")
    return [name for name in case_names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def run_cases(case_names, peer_package, options):
    """Return {case name: {"ours": result, "peer": result}}."""
    results = {}
    our_worker = Worker(sys.executable, "ohmtorch", options.device, options.timeout)
    peer_python = options.peer or sys.executable
    peer_worker = Worker(peer_python, peer_package, options.device, options.timeout)
    with closing(our_worker), closing(peer_worker):
        # The packages alternate, so that a change in the machine's speed affects both.
        for name in case_names:
            results[name] = {"ours": our_worker.run_case(name), "peer": peer_worker.run_case(name)}
            print(report.format_case_row(name, results[name]), file=sys.stderr, flush=True)
            if options.json:
                record = {"device": options.device, "peer": peer_package, "cases": results}
                options.json.write_text(json.dumps(record, indent=1))
    return results


def main():
    """Return the exit status, which is 1 if a case failed on ohmtorch."""
    parser = build_parser()
    options = parser.parse_args()
    if options.peer and not shutil.which(options.peer):
        parser.error(f"--peer must be an executable, got {options.peer}")
    # This must precede `select_cases`, which makes `aihwkit` resolve to ohmtorch.
    peer_package = "aihwkit" if options.peer or importlib.util.find_spec("aihwkit") else "PyTorch"
    case_names = select_cases(parser, options.patterns or ["*"])
    if options.list:
        print(*case_names, sep="\n")
        return 0
    results = run_cases(case_names, peer_package, options)
    print(report.format_report(results, peer_package))
    return int(any("error" in result["ours"] for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
