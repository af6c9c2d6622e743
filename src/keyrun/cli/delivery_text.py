"""Environments and deliveries, as text for people."""

from keyrun.ci.delivery.values import Deliveries, DeliveryInfo, EnvironmentInfo, Environments, ImageProvenance
from keyrun.cli.text import labelled, table
from keyrun.model.units import format_span


def environments(value: Environments) -> str:
    return (
        "\n".join(map(environment, value.environments)) or "No environments yet: see `keyrun environment set --help`."
    )


def environment(value: EnvironmentInfo) -> str:
    own = value.settings
    judge = (
        f"the task {own.canary_task}"
        if own.canary_task
        else f"{own.canary_query} <= {own.canary_max:g} at {value.prometheus}"
    )
    rows = {
        "registry": own.registry + ", with a login" * value.has_registry_login,
        "file": f"{own.file} in {value.url}"
        + f" on {own.branch}" * bool(own.branch)
        + ", merged by keyrun" * own.merges,
        "source": own.source,
        "approvals": str(own.approvals or ""),
        "freezes": ", ".join(own.freezes),
        "canary": own.canary_file and f"{own.canary_file} for {format_span(own.canary_for_s)}, judged by {judge}",
    }
    listed = [*((label, text) for label, text in rows.items() if text), *labelled("note", value.notes)]
    return "\n".join(
        [f"{value.name} of {value.repo}" + " (production)" * own.is_production, *table(("", *row) for row in listed)]
    )


def deliveries(value: Deliveries) -> str:
    rows = [
        (d.delivery, d.status, d.name + " (dry run)" * d.is_dry_run, d.environment, str(d.commit)[:12], d.step, d.why)
        for d in value.deliveries
    ]
    return "\n".join(table(rows)) or "No deliveries yet. One needs deliver() in a verified commit, and its environment."


def delivery(value: DeliveryInfo) -> str:
    lines = [
        f"{value.delivery}: {value.name} to {value.environment}, at {value.commit}" + " (dry run)" * value.is_dry_run
    ]
    rows = []
    for each in value.steps:
        said = [*filter(None, [each.run]), *each.notes, *(each.edit.diff.splitlines()[2:] if each.edit else ())]
        rows += [(each.status, each.step, next(iter(said), "")), *(("", "", line) for line in said[1:])]
    return "\n".join([*lines, *table(rows), value.url, f"{value.status}  {value.why}".strip()])


def provenance(value: ImageProvenance) -> str:
    said = f"{value.image} was built from {value.commit} of {value.repo}, in {value.delivery}."
    return "\n".join([said, *value.problems, "VERIFIED" if value.verified else "NOT VERIFIED"])
