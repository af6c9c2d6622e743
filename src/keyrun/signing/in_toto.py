"""The frame of everything that keyrun signs."""

from collections.abc import Mapping


def statement_about(subjects: Mapping[str, str], predicate_type: str, predicate: object) -> dict[str, object]:
    """`subjects` has a SHA-256 for each name."""
    return {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [{"name": name, "digest": {"sha256": digest}} for name, digest in subjects.items()],
        "predicateType": predicate_type,
        "predicate": predicate,
    }
