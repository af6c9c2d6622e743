"""Which jobs a worker may take, and in what. It is said twice: for one job, and in SQL for the queue."""

from collections.abc import Sequence
from typing import Any

from keyrun.ci.config import Config
from keyrun.ci.rows import Job, Worker
from keyrun.db.protocol import marks
from keyrun.model.environment import ANY_GPU
from keyrun.model.results import Isolation
from keyrun.model.units import format_size


def isolation_of(worker: Worker, job: Job, config: Config) -> Isolation:
    needs_one = job.tier in _tiers_in_vms(worker, config) or job.kvm or (job.gpus > 0 and worker.passes_gpus)
    return "microvm" if needs_one else "namespaces"


def could_take(worker: Worker, job: Job, config: Config, *, at_any_size: bool = False) -> bool:
    sees = worker.repositories is None or job.repository in worker.repositories
    is_suited = job.platform == worker.platform and job.host in (None, worker.host) and job.is_open <= worker.runs_open
    if worker.tier == "mixed" and job.tier == "untrusted" and (job.is_open or job.names_hosts):
        return False  # either would give a stranger the server's own network, or its logins
    if isolation_of(worker, job, config) == "microvm":
        has_devices = job.kvm <= _nests(worker) and (job.gpus == 0 or worker.passes_gpus)
        is_suited = is_suited and _has_image(worker) and job.host is None and has_devices
    has_gpus = job.gpus <= worker.gpus and job.gpu in _gpu_kinds(worker)
    is_allowed = sees and job.tier in _tiers(worker, config) and job.avoids != worker.class_name
    return is_allowed and is_suited and has_gpus and (at_any_size or job.size.fits_in(worker.size))


def condition(worker: Worker, config: Config) -> tuple[str, list[Any]]:
    """For the jobs `j` that it could take at any size, with its values."""
    tiers, in_vms, kinds = _tiers(worker, config), _tiers_in_vms(worker, config), _gpu_kinds(worker)
    clauses = [f"j.tier IN ({marks(tiers)}) AND j.platform = ? AND (j.host IS NULL OR j.host = ?) AND j.is_open <= ?"]
    values: list[Any] = [*tiers, worker.platform, worker.host, worker.runs_open, worker.gpus, *kinds, worker.class_name]
    clauses.append(f"j.gpus <= ? AND j.gpu IN ({marks(kinds)}) AND j.avoids != ?")
    if worker.tier == "mixed":
        clauses.append("(j.tier != 'untrusted' OR j.is_open + j.names_hosts = 0)")
    outside = f"j.tier NOT IN ({marks(['', *in_vms])}) AND j.kvm = 0" + " AND j.gpus = 0" * worker.passes_gpus
    inside = "j.host IS NULL" + " AND j.kvm = 0" * (not _nests(worker)) + " AND j.gpus = 0" * (not worker.passes_gpus)
    clauses.append(f"({outside} OR {inside})" if _has_image(worker) else outside)
    values += ["", *in_vms]
    if worker.repositories is not None:
        clauses.append(f"j.repository IN ({marks(worker.repositories)})")
    return " AND ".join(clauses), [*values, *(worker.repositories or ())]


def needs_of(job: Job, config: Config) -> list[str]:
    gpus = f"{job.gpus} gpus" + f" ({job.gpu})" * (job.gpu not in ("", ANY_GPU))
    needs = [job.platform, f"{job.cpus} cpus", format_size(job.memory), *[gpus] * bool(job.gpus)]
    needs += ["open tasks"] * job.is_open + [f"the host {job.host}"] * bool(job.host)
    needs += ["another token than the one that first built it"] * bool(job.avoids)
    return needs + ["microVMs"] * (job.tier in config.vm.required or job.kvm) + ["nested virtualization"] * job.kvm


def _tiers(worker: Worker, config: Config) -> list[str]:
    return [tier for tier in worker.keys if config.worker.forks or (worker.tier, tier) != ("mixed", "untrusted")]


def _tiers_in_vms(worker: Worker, config: Config) -> Sequence[str]:
    if worker.isolation == "microvm":
        return list(worker.keys)
    return [*config.vm.required, *["untrusted"] * (worker.tier == "mixed")]


def _gpu_kinds(worker: Worker) -> list[str]:
    """A worker that names no kind is of an earlier release, and cannot read a key that does."""
    return ["", *([worker.gpu, ANY_GPU] if worker.gpu else [])]


def _has_image(worker: Worker) -> bool:
    return bool(worker.vm and worker.vm.image)


def _nests(worker: Worker) -> bool:
    return bool(worker.vm and worker.vm.nests)
