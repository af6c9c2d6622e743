"""Taking a worker's word: one result for each lease, signed with its own key, for blobs that it has really sent."""

from collections.abc import Sequence

from keyrun.auth.roles import Caller
from keyrun.ci import holdings, jobs, leases, vm_images
from keyrun.ci.cancellation import keep_log_of_stopped
from keyrun.ci.hub import Hub
from keyrun.ci.rows import CHANGES, LEASES, REPOS, WORKERS, Job, Lease, Outcome
from keyrun.ci.session import open_session
from keyrun.diagnose.findings import decode
from keyrun.execute.executor import Work
from keyrun.execute.search import Search
from keyrun.local.session import Session
from keyrun.local.tests import add_to_history
from keyrun.local.trials import says_something
from keyrun.model.environment import Environment
from keyrun.model.errors import UsageError
from keyrun.model.files import EXECUTABLE, FILE, FOLDER, LINK, File, is_within, parents
from keyrun.model.ids import Digest
from keyrun.model.results import Execution
from keyrun.plan.manifest import Manifest
from keyrun.signing.dsse import verify
from keyrun.signing.statement import statement
from keyrun.store.blobs import BadBlob
from keyrun.store.trees import EMPTY_TREE, contents_of, read_tree


def accept(hub: Hub, caller: Caller, lease_id: str, execution: Execution, seconds: float) -> None:
    lease, job = leases.held(hub, caller, lease_id)
    manifest = leases.manifest_of(hub, job)
    try:
        _check(hub, lease, job, manifest, execution)
        work = Work(manifest, Environment.decode(hub.blobs.read(job.spec.environment)), job.spec.kind, None)
    except BadBlob:  # one that the worker was told not to send, since the records had it
        holdings.forget_lost(hub, [*execution.blobs, *execution.trees])
        raise
    change = CHANGES.get(hub.db, job.change)._replace(tier=job.tier, scope=job.scope)
    with open_session(hub, REPOS.get(hub.db, job.repository), change) as session, hub.db.transaction():
        lease, job = leases.held(hub, caller, lease_id)
        if session.store.results.execution(execution.id):
            raise _refused("its ID has been used before")
        if execution.verdict in ("machine", "canceled"):
            is_canceled = execution.verdict == "canceled" and not jobs.is_wanted(hub, job.id)
            leases.end(hub, lease, "canceled" if is_canceled else "failed", seconds if is_canceled else 0)
            if not execution.has_lost_its_guest and leases.try_again(hub, lease, job):
                return
            if is_canceled:
                _record(hub, session, lease, execution, reusable=False)
                keep_log_of_stopped(hub, lease, execution)
            if execution.verdict == "canceled":
                jobs.finish(hub, job, Outcome(failure="its worker stopped it"))
                return
        else:
            leases.end(hub, lease, "finished", seconds)
            if execution.vm_image:
                vm_images.count_task(hub, execution.vm_image)
        is_repeat = job.spec.purpose == "repeat"
        if not is_repeat or says_something(work, execution):
            add_to_history(session, job.task, execution, is_comparable=not job.is_open)
        flaky = _record(hub, session, lease, execution, reusable=not (job.is_open or is_repeat))
        if is_repeat and not says_something(work, execution):  # kept for the audit to read, and no evidence
            hub.db.execute("UPDATE executions SET scope = ? WHERE id = ?", (lease.run, execution.id))
        jobs.finish(hub, job, Outcome(lease.run, lease.task, flaky), execution.id)


def accept_search(hub: Hub, caller: Caller, lease_id: str, found: Sequence[str], seconds: float) -> None:
    with hub.db.transaction():
        lease, job = leases.held(hub, caller, lease_id)
        if job.spec.search is None or not {file.path for file in spare_files(hub, job)} >= set(found):
            raise _refused("it names files that were not offered")
        leases.end(hub, lease, "finished", seconds)
        jobs.finish(hub, job, Outcome(lease.run, lease.task, found=tuple(found)))


def accept_failure(hub: Hub, caller: Caller, lease_id: str, why: str, *, is_passing: bool, lacks_blob: bool) -> None:
    lease, job = leases.held(hub, caller, lease_id)
    # The server looks for itself, so that a worker cannot have others' results taken away.
    deps = leases.manifest_of(hub, job).deps if lacks_blob else ()
    withdrawn = sum(holdings.withdraw_if_lost(hub, job.repository, tree) for tree in deps)
    with hub.db.transaction():
        lease, job = leases.held(hub, caller, lease_id)
        leases.end(hub, lease, "failed")
        if withdrawn or not ((is_passing or lacks_blob) and leases.try_again(hub, lease, job)):
            jobs.finish(hub, job, Outcome(lease.run, lease.task, failure=why, lost_inputs=bool(withdrawn)))


def spare_files(hub: Hub, job: Job) -> list[File]:
    return Search.decode(hub.blobs.read(job.spec.search)).spare if job.spec.search else []


def _record(hub: Hub, session: Session, lease: Lease, execution: Execution, *, reusable: bool) -> bool:
    """Returns whether its key is flaky."""
    flaky = session.store.results.record(execution, reusable=reusable)
    made = "UPDATE executions SET worker = ?, leased_at = ?, cost = ? WHERE id = ?"
    hub.db.execute(made, (lease.worker, lease.granted_at, LEASES.get(hub.db, lease.id).cost, execution.id))
    return flaky


def _check(hub: Hub, lease: Lease, job: Job, manifest: Manifest, execution: Execution) -> None:
    has_passed = execution.verdict in ("passed", "flaky")
    if (execution.key, execution.environment) != (job.key, job.spec.environment) or job.spec.search:
        raise _refused("it is not for the leased task")
    if not lease.has_started or not execution.envelope or has_passed != (execution.outputs is not None):
        raise _refused("it is not what an execution leaves")
    if execution.verdict in ("pre_existing", "never_ran") or (execution.failure_kind is None) != (
        has_passed or execution.verdict == "canceled"
    ):
        raise _refused("its verdict is not one that an execution has")
    if lease.isolation == "microvm" and execution.isolation != "microvm":
        raise _refused("the task had to run in a microVM")
    if (execution.vm_image or (has_passed and execution.isolation == "microvm")) and not vm_images.IMAGES.find(
        hub.db, execution.vm_image or ""
    ):
        raise _refused("its microVM's image is not one of this server's")
    _check_sent(hub, job, {*execution.blobs, *execution.trees})
    worker = WORKERS.get(hub.db, lease.worker)
    try:
        signed = verify(hub.blobs.read(execution.envelope), bytes.fromhex(worker.keys[job.tier]))
        if signed != statement(execution, job.origin, is_mixed_host=worker.tier == "mixed"):
            raise ValueError("it signed something else")
        for tree, roots in ((execution.outputs, manifest.recipe.outputs), (execution.reports, manifest.recipe.reports)):
            _check_paths(read_tree(hub.blobs, tree) if tree else [], roots)
        if execution.findings:
            decode(hub.blobs.read(execution.findings))
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise _refused(str(error)) from None
    _check_sent(hub, job, contents_of(hub.blobs, execution.trees))


def _check_paths(files: list[File], roots: tuple[str, ...]) -> None:
    modes = {file.path: file.mode for file in files}
    for path, mode, content, size in files:
        is_plain = {"", ".", ".."}.isdisjoint(path.split("/")) and "\0" not in path and len(modes) == len(files)
        is_declared = any(is_within(path, root) for root in roots)
        is_typed = mode in (FILE, EXECUTABLE, LINK, FOLDER) and isinstance(content, str) and isinstance(size, int)
        if not (is_plain and is_declared and is_typed) or any(modes.get(up, FOLDER) != FOLDER for up in parents(path)):
            raise ValueError(f"no task could have written {path[:200]!r}")


def _check_sent(hub: Hub, job: Job, digests: set[Digest]) -> None:
    if missing := holdings.missing(hub, job.origin, sorted(digests - {EMPTY_TREE})):
        raise _refused(f"the blob {missing[0][:64]!r} has not been sent")


def _refused(why: str) -> UsageError:
    return UsageError("bad_result", f"the result is refused: {why}", "Run the same version of keyrun as the server.")
