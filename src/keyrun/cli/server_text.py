"""A server's values, as text for people."""

from keyrun.admission.prices import dollars
from keyrun.ci import values
from keyrun.cli import failure_text
from keyrun.cli.merge_text import whose
from keyrun.cli.text import counts_of, labelled, outcome, table, took
from keyrun.model.units import format_size
from keyrun.model.wording import counted


def runs(value: values.ServerRuns) -> str:
    rows = [
        (
            r.run,
            r.status,
            r.check,
            _ref(r),
            (r.commit or "working tree")[:12],
            r.started_at,
            took(r.duration_s),
            _brief(r),
        )
        for r in value.runs
    ]
    return "\n".join(table(rows)) or "No runs yet. If you expected one, `keyrun repo list` may say why."


def run_detail(value: values.ServerRunDetail) -> str:
    spent = f", took {took(value.duration_s)}" if value.duration_s else ""
    at = f", at {value.commit}" if value.commit else ""
    lines = [f"{value.run}: {value.check} on {_ref(value)} of {value.repo}{at}"]
    lines += [f"Started {value.started_at}{spent}; {value.tier} tier, {value.lane} lane"]
    rows = [(t.status, t.source or "", t.task, took(t.duration_s), outcome(t)) for t in value.tasks]
    lines += table([*rows, *((t.status, "", t.task, "", t.detail) for t in value.active)])
    lines += [f"note: {note}" for note in value.notes]
    return "\n".join([*lines, *_why(value), f"{value.status}  {counts_of(value.counts)}  {dollars(value.usd)}"])


def followed(value: values.ServerRunDetail) -> str:
    from keyrun.cli.text import run

    return "\n".join([*_why(value), run(value)])


def failures(value: values.ServerFailures) -> str:
    lines = _error(value.error) + [f"{name} failed, in another CI system." for name in value.failed_elsewhere]
    if value.status not in ("PASSED", "FAILED"):
        lines.append(f"It is {value.status.lower()}, so not every task has been judged.")
    lines += [
        f"{each.test or each.task} fails alike in {counted(each.pull_request_count, 'pull request')}: {whose(each)}."
        for each in value.clusters[:5]
        if each.pull_request_count > 1 or each.since
    ]
    has_any = value.failures or value.pre_existing or value.flaky
    if not (lines or has_any) and value.status == "FAILED":
        return "It failed, though no task did: see `keyrun runs show`."
    return "\n".join([failure_text.failures(value), *lines] if has_any or not lines else lines)


def repositories(value: values.Repositories) -> str:
    return "\n".join(map(repository, value.repositories)) or "No repositories yet: see `keyrun repo add --help`."


def repository(value: values.RepositoryInfo) -> str:
    policy = value.policy
    protected = [value.default_branch or "no branch yet"] if policy.protected is None else policy.protected
    lists = {"protected": protected, "release": policy.release, "ignored": policy.ignored}
    lists |= {"agents": [*policy.agent_accounts, *policy.agent_branches], "submodules": policy.submodules}
    rows = [(label, ", ".join(names)) for label, names in lists.items() if names and not value.is_insights_only]
    changed = (
        f"{name.replace('_', '-')} {str(own).lower()}"
        for name, own in value.automation._asdict().items()
        if own != getattr(values.Automation(), name)
    )
    rows += labelled("merges", filter(None, [", ".join(changed)]))
    rows += labelled("checks", [f"{c.name} at {c.url}" + ", required" * c.required for c in value.external_checks])
    rows += [("audited", f"{counted(value.hits_rerun, 'hit')} run again, {value.wrong_hits} wrong")] * bool(
        value.hits_rerun
    )
    rows += labelled("error", filter(None, [value.error]))
    if (
        isinstance(value, values.AddedRepository)
        and value.forge != "git"
        and value.notes
        and not value.is_insights_only
    ):
        rows += [("webhook", value.webhook_url), ("secret", value.webhook_secret)]
    rows += labelled("note", value.notes)
    return "\n".join([f"{value.name}: {value.url} ({value.forge})", *table(("", *row) for row in rows)])


def tokens(value: values.Tokens) -> str:
    def state(token: values.TokenInfo) -> str:
        return "revoked" if token.revoked_at else f"until {token.expires_at}" if token.expires_at else ""

    rows = [
        (t.id, t.role, t.tier or "", t.name, ", ".join(t.repositories or ["all"]), t.created_at, state(t))
        for t in value.tokens
    ]
    return (
        "\n".join(table([("id", "role", "tier", "name", "repositories", "created", ""), *rows]))
        if rows
        else "No tokens yet."
    )


def revoked(value: values.RevokedToken) -> str:
    return (
        f"Revoked {value.name} ({value.id})"
        + f", and {counted(value.results_revoked, 'result')}" * (value.role == "worker")
        + "."
    )


def secrets(value: values.SecretList) -> str:
    rows = [("secret", "task", "branch", "lane", "updated"), *(each[1:] for each in value.secrets)]
    return "\n".join(table(rows)) if value.secrets else "No secrets."


def budgets(value: values.Budgets) -> str:
    def maybe(amount: float | None) -> str:
        return "-" if amount is None else dollars(amount)

    rows = [
        (b.kind, b.name, b.period, maybe(b.cap_usd), dollars(b.spent_usd), maybe(b.left_usd)) for b in value.budgets
    ]
    lines = (
        table([("budget", "", "per", "cap", "spent", "left"), *rows]) if rows else ["No budgets, and nothing spent."]
    )
    return "\n".join([*lines, *table(("held:", h.run, h.repo, h.ref, h.message) for h in value.held)])


def fleet(value: values.Fleet) -> str:
    def size(w: values.WorkerInfo) -> str:
        return f"{counted(w.cpus, 'cpu')}, {format_size(w.memory)}" + f", {counted(w.gpus, 'gpu')}" * bool(w.gpus)

    def vm(w: values.WorkerInfo) -> str:
        if not (w.vm and w.vm.image):
            return ""
        return f"microVM {w.vm.image[:12]}" + ", emulated" * (w.vm.accelerator == "tcg") + ", canary" * w.is_canary

    rows = ((w.id, w.name, w.tier, w.platform, size(w), w.state, f"{w.running} running", vm(w)) for w in value.workers)
    problems = (f"{w.name}: {w.vm.problem}" for w in value.workers if w.vm and w.vm.problem and w.state == "online")
    workers = [*table(rows), *problems]
    lanes = [(lane.lane, *("-" if n is None else str(n) for n in lane[1:])) for lane in value.lanes]
    return "\n".join(
        [*(workers or ["No workers."]), "", *table([("lane", "floor", "cap", "in use", "waiting"), *lanes])]
    )


def audit_log(value: values.AuditLog) -> str:
    return "\n".join(table((str(e.number), e.at, e.actor, e.action, e.repo or "", e.subject) for e in value.entries))


def provenance(value: values.Provenance) -> str:
    said = f"{value.task} in {value.run} was signed by {value.worker}, on the {value.tier} tier"
    mixed = value.statement and value.statement["predicate"]["mixed_host"]
    lines = [said + (", on a host that also runs shared work." if mixed else "."), *value.problems]
    return "\n".join([*lines, "VERIFIED" if value.verified else "NOT VERIFIED"])


def expired(value: values.Expired) -> str:
    removed = f"{counted(value.blobs, 'blob')} ({format_size(value.bytes)})"
    return f"Expired the outputs of {counted(value.executions, 'execution')}, and removed {removed}."


def _ref(run: values.ServerRun) -> str:
    if run.ref.startswith("refs/keyrun/"):
        return f"a request of {run.author or 'the server'}"
    return f"#{run.pull_request}" if run.pull_request else run.ref.removeprefix("refs/heads/")


def _brief(run: values.ServerRun) -> str:
    return f"held for {run.held.reason}" if run.held else run.error.code if run.error else counts_of(run.counts)


def _why(run: values.ServerRun) -> list[str]:
    return [f"held for {run.held.reason}: {run.held.message}"] if run.held else _error(run.error)


def _error(error: values.RunError | None) -> list[str]:
    if error is None:
        return []
    place = "".join(f"{part}:" for part in (error.path, error.line) if part)
    return [f"error: {place}{' ' * bool(place)}{error.message}", f"hint: {error.hint}"]
