"""What must hold once a site has come to rest. Each check lists what breaks it, from evidence that it only reads."""

from collections import Counter
from dataclasses import dataclass

from tests.faults import oracle
from tests.support.site import UNFINISHED

PRICE_OF_A_SECOND = 12_500
"""In nano-dollars, at $0.045 an hour."""

_QUERIES = {
    "runs": """SELECT runs.id, runs.number, runs.commit_id, kind, base, status, error
               FROM runs JOIN changes ON changes.id = runs.change ORDER BY runs.number""",
    "tasks": "SELECT run, task, verdict, source, outputs, message, execution FROM run_tasks",
    # Not through their jobs, which expire. A search for forgotten inputs leaves no execution, and so has no key.
    "leases": """SELECT l.id, job, run, task, key, ending, l.cost, vcpu_seconds, evicted
                 FROM leases l LEFT JOIN executions e ON e.worker = l.worker AND leased_at = granted_at""",
    "jobs": "SELECT id, task, state FROM jobs WHERE state != 'done'",
    "changes": "SELECT id, ref FROM changes WHERE is_current = 1 AND is_prepared = 0",
    "failing": "SELECT kind, subject FROM wakes WHERE failures > 0",
    "spending": "SELECT sum(amount) AS amount FROM spending WHERE kind = 'project'",
    "totals": "SELECT status, runs FROM run_totals",
}


@dataclass
class Evidence:
    pushes: dict
    """By commit, as the stream made them."""
    checks: dict
    """By commit, as the forge shows them."""
    ever_passed: set
    verified: dict
    """By repository, the commit of main@verified on the forge."""
    runs: list
    tasks: list
    leases: list
    jobs: list
    changes: list
    failing: list
    spending: list
    totals: list

    @classmethod
    def of(cls, site, stream):
        with site.records() as db, db.snapshot():
            run = db.connection.exec_driver_sql
            rows = {name: list(map(dict, run(q).mappings())) for name, q in _QUERIES.items()}
        checks = {
            push.commit: "pending" if source.is_pending(push) else source.check_of(push)
            for source in stream.sources
            for push in source.pushes
        }
        passed = {commit for source in stream.sources for commit in source.ever_passed()}
        listed = "for-each-ref", "--format=%(objectname)", "refs/heads/main@verified"
        verified = {s.name: s.on.hub.repositories[s.on.slug].git(*listed).strip() for s in stream.sources}
        return cls({push.commit: push for push in stream.pushes}, checks, passed, verified, **rows)

    def ended(self):
        """Each run that has a verdict, with its tasks and the files that it must have tested."""
        tasks = {}
        for task in self.tasks:
            tasks.setdefault(task["run"], []).append(task)
        for run in self.runs:
            if run["status"] in ("PASSED", "FAILED", "CANCELED"):
                files = self.pushes[run["commit_id"]].files
                if run["kind"] == "pull_request" and run["base"]:
                    files = files | {"l": self.pushes[run["base"]].files["l"]}
                yield run, tasks.get(run["number"], []), files

    def counted(self):
        """By commit, its runs that the forge's check is about, the oldest first."""
        runs = {}
        for run in self.runs:
            if run["kind"] != "branch":
                runs.setdefault(run["commit_id"], []).append(run)
        return runs

    def machine_failures(self):
        """By run, why."""
        told = {
            run["id"]: run["error"] or next((t["message"] for t in tasks if t["verdict"] == "machine"), None)
            for run, tasks, _ in self.ended()
            if run["status"] == "FAILED"
        }
        return {run: why for run, why in told.items() if why}


def lost(seen):
    # A failure is told at once, and its author may move on before the run has ended.
    runs, told = seen.counted(), {task["run"] for task in seen.tasks if task["verdict"] in ("code", "machine")}
    for commit, push in seen.pushes.items():
        judged = (run["status"] != "CANCELED" or run["number"] in told for run in runs.get(commit, ()))
        if push.is_owed and not any(judged):
            yield f"{push} has no run"


def stuck(seen):
    yield from (f"{run} has not ended" for run in seen.runs if run["status"] in UNFINISHED)
    yield from (f"{lease} has not ended" for lease in seen.leases if not lease["ending"])
    yield from (f"{each} is left" for each in (*seen.jobs, *seen.changes, *seen.failing))


def charged_twice(seen):
    charged = [lease for lease in seen.leases if lease["cost"]]
    for lease in charged:
        if lease["ending"] not in ("finished", "canceled"):
            yield f"{lease} gave nothing, and was charged"
        if lease["cost"] != lease["vcpu_seconds"] * PRICE_OF_A_SECOND:
            yield f"{lease} was charged for more than its time"
    finished = [lease for lease in charged if lease["ending"] == "finished"]
    yield from (f"{job} was charged {n} times" for job, n in Counter(e["job"] for e in finished).items() if n > 1)
    # Outputs of which every copy was lost are built again, and that is paid for.
    work = Counter((e["run"], e["task"], e["key"]) for e in finished if not e["evicted"])
    yield from (f"{each} was charged {n} times" for each, n in work.items() if n > 1)
    if (spent := seen.spending[0]["amount"] or 0) != (costs := sum(lease["cost"] for lease in charged)):
        yield f"the ledger has {spent}, and the leases cost {costs}"


def miscounted(seen):
    added = sum((Counter({each["status"]: each["runs"]}) for each in seen.totals), Counter())
    if added != (ended := Counter(run["status"] for run, _, _ in seen.ended())):
        yield f"the totals have {added}, and the runs are {ended}"


def wrong(seen):
    for run, tasks, files in seen.ended():
        verdicts, trees = oracle.verdicts(files), oracle.output_trees(files)
        for task in tasks:
            name, verdict = task["task"], task["verdict"]
            if verdict not in (verdicts[name], "machine", "never_ran", "canceled"):
                yield f"{task} of {run} has the wrong verdict for {files}"
            if verdict == "passed" and task["outputs"] != trees[name]:
                yield f"{task} of {run} has the wrong outputs for {files}"
        said = {task["task"]: task["verdict"] for task in tasks}
        if run["status"] == "PASSED" and not (oracle.is_good(files) and said == verdicts):
            yield f"{run} passed with {said} for {files}"
        if run["error"] and '"exit_status":3' not in run["error"].replace(" ", ""):
            yield f"{run} blames the code"
        elif run["status"] == "FAILED" and not (run["error"] or {"code", "machine"} & {*said.values()}):
            yield f"{run} failed with {said}"


def wrong_on_the_forge(seen):
    runs, excused = seen.counted(), seen.machine_failures()
    for commit, push in seen.pushes.items():
        last = runs[commit][-1] if commit in runs else None
        if last is None or last["status"] == "CANCELED":
            right = set() if push.is_tip else {None, "canceled"}
        else:
            right = {"passed" if oracle.is_good(push.files) and last["id"] not in excused else "failed"}
            right |= {"canceled"} if push.pull and not push.is_tip else set()  # it was about to be checked again
        if commit in seen.ever_passed and not oracle.is_good(push.files):
            yield f"{push} was shown to pass"
        if seen.checks[commit] not in right:
            yield f"{push} shows {seen.checks[commit]} after {last}"
        if push.is_tip and not push.pull and right == {"passed"} and seen.verified[push.repo] != commit:
            yield f"{push} is not verified"


def not_healed(seen):
    """With no fault in force, a machine's verdict is lasting damage."""
    runs, excused = seen.counted(), seen.machine_failures()
    for commit, push in seen.pushes.items():
        if push.is_calm and commit in runs and (why := excused.get(runs[commit][0]["id"])):
            yield f"{push} still failed: {why}"


CHECKS = (lost, stuck, charged_twice, miscounted, wrong, wrong_on_the_forge, not_healed)


def breaches(seen, checks=CHECKS):
    return [f"{check.__name__}: {each}" for check in checks for each in check(seen)]
