"""A job's timeout, services and container."""

import math
import re

from keyrun.migrate.draft import services
from keyrun.migrate.draft.work import Code, Unmatched, Work
from keyrun.migrate.values import remark
from keyrun.model.errors import DefinitionError
from keyrun.workflows.document import Node
from keyrun.workflows.expressions.evaluate import Scope
from keyrun.workflows.expressions.values import Partial

_WEEK_MINUTES = 7 * 24 * 60


def read_settings(work: Work, job: Node, scope: Scope) -> Partial:
    """Returns the `job` context, which has the services' ports."""
    ports = {}
    if isinstance(minutes := job["timeout-minutes"].value(scope), float) and 0 < minutes <= _WEEK_MINUTES:
        work.settings["timeout"] = f"{math.ceil(minutes)}m"
    listed = job["services"].content
    for name, node in listed.items() if isinstance(listed, dict) else ():
        try:
            port = services.add_service(work, node, scope)
            inside = (
                re.findall(r"(\d+)(?:/tcp)?$", "\n".join(node["ports"].texts()), re.MULTILINE)
                if isinstance(node.content, dict)
                else []
            )
            ports[name] = Partial(f"job.services.{name}", {"ports": dict.fromkeys(inside, str(port))})
        except (Unmatched, DefinitionError) as why:
            work.notes.append(remark(node.at, f"the service {name} is left out: {why}"))
    if (container := job["container"]).content is not None:
        image = (container["image"] if isinstance(container.content, dict) else container).value(scope)
        if isinstance(image, str) and re.fullmatch(r"\S+@sha256:[0-9a-f]{64}", image):
            work.settings["root"] = Code("oci_root", image)
        elif image:
            work.notes.append(remark(container.at, "its container is left out: give oci_root() the image's digest"))
    return Partial("job", {"services": Partial("job.services", ports)})
