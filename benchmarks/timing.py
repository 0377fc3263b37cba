"""Measures the time and the memory of a step, which is any function without arguments."""

import gc
import itertools
import statistics
import time
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

#: The minimum total duration of the timed calls of one case.
CASE_SECONDS = 0.5
#: The target duration of the calls between two device synchronizations.
SAMPLE_SECONDS = 0.02


class BenchmarkContext(NamedTuple):
    """The package and the device under measurement.

    Attributes:
        package: "ohmtorch", "aihwkit" or "PyTorch".
        device: "cpu" or "cuda".
    """

    package: str
    device: str

    @property
    def is_digital(self):
        return self.package == "PyTorch"

    def require_analog(self):
        if self.is_digital:
            raise NotImplementedError("this case has no digital counterpart")

    def synchronize(self):
        getattr(torch, self.device).synchronize()

    def measure_seconds(self, step, call_count=1):
        """Return the mean seconds of `call_count` consecutive calls."""
        self.synchronize()
        start_time = time.perf_counter()
        for _ in range(call_count):
            step()
        self.synchronize()
        return (time.perf_counter() - start_time) / call_count

    def measure_median_ms(self, step):
        """Return the median milliseconds of one call, after compilation and warm-up."""
        gc.collect()
        step()
        warmup_times = [self.measure_seconds(step)]
        # ohmtorch may also compile in its second call, so a slow call does not end its warm-up.
        if warmup_times[0] < CASE_SECONDS or self.package == "ohmtorch":
            warmup_times += [self.measure_seconds(step) for _ in range(2)]
        estimated_seconds = min(warmup_times)
        calls_per_sample = max(1, int(SAMPLE_SECONDS / estimated_seconds))
        min_sample_count = 3 if estimated_seconds < CASE_SECONDS else 1
        samples = []
        while len(samples) < min_sample_count or calls_per_sample * sum(samples) < CASE_SECONDS:
            samples.append(self.measure_seconds(step, calls_per_sample))
        return 1e3 * statistics.median(samples)


def measure_peak_bytes(step, device):
    """Return the peak that one call takes from PyTorch's allocator. aihwkit's C++ bypasses it."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - initial_bytes
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        step()
    events = trace.profiler.kineto_results.events()
    memory_events = [event for event in events if event.name() == "[memory]"]
    memory_events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in memory_events))


def make_timed_case(build_step, *args, **kwargs):
    """Return a case of the suite that times the step `build_step(context, *args, **kwargs)`."""

    def run_case(context):
        step = build_step(context, *args, **kwargs)
        return {"ms": context.measure_median_ms(step)}

    return run_case
