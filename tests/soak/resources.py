"""What the server's processes hold while no request runs, and whether that levels off."""

from contextlib import suppress

import psutil
from msgspec import Struct

from tests.serving import wait_for

MIB = 2**20
FRONT_GROWTH_MIB = 24
"""From the first round on. A version that a reload left behind would take 30."""
CALM_FRONT_GROWTH_MIB = 6
WORKER_GROWTH_MIB = 32
DESCRIPTOR_GROWTH = 2
SETTLE_SECONDS = 60
WORK = [
    "ovms_current_graphs",
    "ovserve:num_requests_running",
    "ovserve:num_requests_waiting",
    "ovserve:kv_cache_usage_perc",
]


class Held(Struct):
    mib: int
    descriptors: int


class Sample(Struct):
    front: Held
    worker: Held
    """With its children."""


def workers(server):
    """The newest comes last."""
    return sorted(psutil.Process(server.process.pid).children(), key=psutil.Process.create_time)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def held_by(*processes):
    memory = sum(process.memory_info().rss for process in processes)
    descriptors = sum(p.num_handles() if psutil.WINDOWS else p.num_fds() for p in processes)
    return Held(memory // MIB, descriptors)


def sample_at_rest(server):
    """Fails if a run, a job, a cache block or a replaced worker outlives its requests."""

    def leftovers():
        work = {name: value for name in WORK if (value := server.metric(name))}
        return work if len(workers(server)) == 1 else work | {"workers": workers(server)}

    try:
        wait_for(lambda: not leftovers(), SETTLE_SECONDS)
    except AssertionError:
        raise AssertionError(f"The server did not come to rest: {leftovers()}") from None
    [worker] = workers(server)
    return Sample(held_by(psutil.Process(server.process.pid)), held_by(worker, *worker.children()))


def growth(name, before, after, allowed_mib):
    """Complaints, if any."""
    if after.mib - before.mib > allowed_mib:
        yield f"The {name}'s memory grew from {before.mib} to {after.mib} MiB."
    if after.descriptors - before.descriptors > DESCRIPTOR_GROWTH:
        yield f"The {name}'s descriptors grew from {before.descriptors} to {after.descriptors}."
