"""A subprocess that runs cases on one package, and is restarted after a crash or a timeout.

The parent writes one case name per line to its stdin, and reads one JSON result per line.
"""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
MAX_ERROR_LENGTH = 200


def load_cases(package):
    """Return all cases by name. Plain PyTorch also needs ohmtorch, to import the case tables."""
    if package != "aihwkit":
        import ohmtorch.compat

        ohmtorch.compat.install()
    from benchmarks.suite import lifecycle, physics, shapes

    groups = physics.GROUPS | shapes.GROUPS | lifecycle.GROUPS
    return {
        f"{group_name}/{case_name}": case
        for group_name, cases in groups.items()
        for case_name, case in cases.items()
    }


class Worker:
    """The parent's handle of the subprocess, which starts with the first case."""

    def __init__(self, python, package, device, timeout):
        self.command = [python, "-m", "benchmarks.suite.worker", package, device]
        self.timeout = timeout
        self.process = None
        self.stderr_file = None

    def start_process(self):
        search_paths = [str(REPOSITORY_ROOT), os.environ.get("PYTHONPATH")]
        python_path = os.pathsep.join(path for path in search_paths if path)
        self.stderr_file = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.process = subprocess.Popen(
            self.command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.stderr_file,
            bufsize=0,
            start_new_session=True,
            env=os.environ | {"PYTHONPATH": python_path},
        )

    def run_case(self, name):
        """Return the case's measurements, or a dict with a "status" and an "error"."""
        if not self.process:
            self.start_process()
        with suppress(BrokenPipeError):  # A process that has exited is reported below.
            self.process.stdin.write(f"{name}\n".encode())
        readable_files, _, _ = select.select([self.process.stdout], [], [], self.timeout)
        if not readable_files:
            self.close()
            return {"status": "timed out", "error": f"no result after {self.timeout:g} s"}
        if response := self.process.stdout.readline():
            return json.loads(response)
        cause = self.describe_exit()
        self.close()
        return {"status": "crashed", "error": cause}

    def describe_exit(self):
        """Wait for the process, and return its signal, or its status and last line of stderr."""
        return_code = self.process.wait()
        if return_code < 0:
            return signal.strsignal(-return_code)
        self.stderr_file.seek(0)
        last_line = "".join(self.stderr_file.readlines()[-1:]).strip()
        return f"exit status {return_code}: {last_line}"

    def close(self):
        """Kill the process group, which includes any process that a case has started."""
        if self.process:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.communicate()
            self.stderr_file.close()
            self.process = None


def describe_failure(package, error):
    """An exception is a failure in ohmtorch, and an unsupported case in any other package."""
    if package == "ohmtorch":
        stack_trace = "".join(traceback.format_exception(error))
        return {"status": "FAILED", "error": f"\n```\n{stack_trace}```"}
    message = "".join(traceback.format_exception_only(error))
    return {"status": "unsupported", "error": " ".join(message.split())[:MAX_ERROR_LENGTH]}


def serve_cases(package, device):
    """Run the case of each line on stdin, until stdin is closed."""
    # Results go to a duplicate of stdout. What the package prints is redirected to stderr.
    result_file = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    warnings.simplefilter("ignore")
    import torch

    from benchmarks.timing import BenchmarkContext

    cases = load_cases(package)
    context = BenchmarkContext(package, device)
    for line in sys.stdin:
        torch.manual_seed(0)
        try:
            result = cases[line.strip()](context)
        except Exception as error:
            context.synchronize()  # This raises, and ends the process, if the GPU is unusable.
            result = describe_failure(package, error)
        print(json.dumps(result), file=result_file, flush=True)


if __name__ == "__main__":
    serve_cases(*sys.argv[1:])
