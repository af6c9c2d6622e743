"""What the host attests about an execution."""

from keyrun.model.results import Execution
from keyrun.model.trust import Origin
from keyrun.signing.in_toto import statement_about

PREDICATE_TYPE = "urn:keyrun:result:v1"


def statement(execution: Execution, origin: Origin, *, is_mixed_host: bool = False) -> dict[str, object]:
    subjects = {"manifest": execution.key, "outputs": execution.outputs, "log": execution.log}
    subjects["fetches"] = execution.fetches
    predicate = execution._asdict() | {"tier": origin.tier}
    if origin.repository:
        predicate |= {"repository": origin.repository, "scope": origin.scope, "mixed_host": is_mixed_host}
    del predicate["envelope"]
    for name in ("fetches", "expires_at", "findings", "vm_image"):  # so that what was signed without them still holds
        if predicate[name] is None:
            del predicate[name]
    return statement_about({name: digest for name, digest in subjects.items() if digest}, PREDICATE_TYPE, predicate)


def attests(signed: dict[str, object], execution: Execution, origin: Origin) -> bool:
    return any(signed == statement(execution, origin, is_mixed_host=mixed) for mixed in (False, True))
