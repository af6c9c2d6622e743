"""Service containers that a toolchain can stand in for."""

import re
from typing import NamedTuple

from keyrun.migrate.draft.variables import known
from keyrun.migrate.draft.work import Code, Unmatched, Work
from keyrun.workflows.document import Node
from keyrun.workflows.expressions.evaluate import Scope


class Server(NamedTuple):
    toolchain: str
    port: int
    run: str
    ready: str


SERVICES = {
    "postgres": Server(
        "postgresql",
        5432,
        'initdb -A trust -U "$POSTGRES_USER" -D /tmp/postgres && exec postgres -D /tmp/postgres -k /tmp -p {port}',
        'psql -h localhost -p {port} -U "$POSTGRES_USER" -c "" "$POSTGRES_DB" ||'
        ' createdb -h localhost -p {port} -U "$POSTGRES_USER" "$POSTGRES_DB"',
    ),
    "redis": Server("redis-server", 6379, "exec redis-server --port {port} --save ''", "redis-cli -p {port} ping"),
}


def image_name(image: str) -> str:
    return re.split(r"[:@]", image.rpartition("/")[2])[0]


def add_service(work: Work, node: Node, scope: Scope) -> int:
    """Returns the port that the container has inside."""
    image = known(node["image"] if isinstance(node.content, dict) else node, scope)
    if not (server := SERVICES.get(name := image_name(image))):
        raise Unmatched(f"start {image} with service(), from a toolchain or a root that has it")
    settings = node.mapping() if isinstance(node.content, dict) else {}
    published = [known(each, scope) for each in node["ports"].items()] if "ports" in settings else []
    outside = (re.fullmatch(rf"(?:.*:)?(\d{{1,5}}):{server.port}(?:/tcp)?", each) for each in published)
    port = next((found[1] for found in outside if found), server.port)
    if name == "postgres":
        given = {key: known(node["env"][key], scope) for key in ("POSTGRES_USER", "POSTGRES_DB") if "env" in settings}
        user = given.get("POSTGRES_USER") or "postgres"
        work.env |= {"POSTGRES_USER": user, "POSTGRES_DB": given.get("POSTGRES_DB") or user} | work.env
    major = re.search(r":(\d+)", image.rpartition("/")[2].partition("@")[0])
    work.toolchains[server.toolchain] = major[1] if major else ""
    work.services.append(
        Code("service", fields=(("run", server.run.format(port=port)), ("ready", server.ready.format(port=port))))
    )
    return int(port)
