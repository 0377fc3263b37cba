"""Independent jobs, such as the trials of a sweep, distributed over the ranks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from tqdm.auto import tqdm


def run_jobs[T](
    jobs: Sequence[Callable[[Callable[[], object]], T]],
    steps_per_job: int,
    description: str,
    progress: bool,
    shard: bool,
    resolve_seeds: Callable[[list[int]], list[int]] | None = None,
) -> list[T]:
    """Run each job without gradients, and return the results in order on every rank.

    Each job has a separate seed, so the results do not depend on the number of ranks.

    Args:
        jobs: Functions that take a callback, which advances the progress bar by one step.
        steps_per_job: How many times each job calls that callback.
        description: The label of the progress bar.
        progress: Whether rank 0 shows the progress bar.
        shard: Whether to distribute the jobs, if a process group is initialized.
        resolve_seeds: Takes the newly drawn seed of each job, and returns the seeds to use.

    Raises:
        RuntimeError: If a job failed on another rank. That rank raises the job's exception.
    """
    is_distributed = shard and dist.is_available() and dist.is_initialized()
    rank = dist.get_rank() if is_distributed else 0
    world_size = dist.get_world_size() if is_distributed else 1
    seeds = torch.randint(2**62, (len(jobs),), device="cpu").tolist()
    if is_distributed:
        dist.broadcast_object_list(seeds)

    local_indices = range(rank, len(jobs), world_size)
    local_results: list[T] = []
    # For each rank: the list of its results, or its error message.
    results_by_rank: list[Any] = [local_results] * world_size
    cuda_devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    step_count = len(local_indices) * steps_per_job
    with (
        torch.no_grad(),
        torch.random.fork_rng(cuda_devices),
        tqdm(total=step_count, desc=description, disable=rank != 0 or not progress) as progress_bar,
    ):
        try:
            if resolve_seeds is not None:
                seeds = resolve_seeds(seeds)
            for job_index in local_indices:
                torch.manual_seed(seeds[job_index])
                local_results.append(jobs[job_index](progress_bar.update))
        except Exception as error:
            if is_distributed:  # The other ranks block in the collective below until this call.
                dist.all_gather_object(results_by_rank, f"rank {rank} failed: {error!r}")
            raise

    if is_distributed:
        dist.all_gather_object(results_by_rank, local_results)
    for rank_results in results_by_rank:
        if isinstance(rank_results, str):
            raise RuntimeError(rank_results)
    return [results_by_rank[index % world_size][index // world_size] for index in range(len(jobs))]
