"""What the host attests about an execution."""

from keyrun.model.results import Execution

PREDICATE_TYPE = "urn:keyrun:result:v1"


def statement(execution: Execution, tier: str) -> dict[str, object]:
    subjects = {"manifest": execution.key, "outputs": execution.outputs, "log": execution.log}
    subjects["fetches"] = execution.fetches
    predicate = execution._asdict() | {"tier": tier, "isolation": "namespaces"}
    del predicate["envelope"]
    for name in ("fetches", "expires_at", "findings"):  # so that what was signed before they existed still holds
        if predicate[name] is None:
            del predicate[name]
    return {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [{"name": name, "digest": {"sha256": digest}} for name, digest in subjects.items() if digest],
        "predicateType": PREDICATE_TYPE,
        "predicate": predicate,
    }
