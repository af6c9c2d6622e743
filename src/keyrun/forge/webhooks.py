"""Checking and reading the webhooks of GitHub, Gitea and Forgejo."""

import hmac
import re
from collections.abc import Mapping
from urllib.parse import unquote_to_bytes

from keyrun.forge import fields
from keyrun.forge.protocol import Event
from keyrun.model.errors import UsageError

_SIGNATURES = {"x-hub-signature-256": "sha256=", "x-gitea-signature": "", "x-forgejo-signature": ""}
_EVENT_HEADERS = ("x-forgejo-event", "x-gitea-event", "x-github-event")
# "edited" is how a change of the target branch arrives.
_PULL_ACTIONS = {"opened", "reopened", "closed", "edited", "synchronize", "synchronized"}
_ACTIONS = {
    "pull_request": _PULL_ACTIONS,
    "pull_request_sync": _PULL_ACTIONS,
    "merge_group": {"checks_requested", "destroyed"},
    "check_run": {"rerequested"},
    "check_suite": {"rerequested"},
    "workflow_job": {"queued", "completed"},
}
_SLUG = re.compile(r"[^/\s]+/[^/\s]+")
_SHORT_REF = re.compile(r"[^ ~^:?*\[\\]+")
_REF = re.compile(f"refs/{_SHORT_REF.pattern}")


def is_signed(secret: str, body: bytes, headers: Mapping[str, str]) -> bool:
    if not secret:  # anyone can sign with that
        return False
    expected = hmac.new(secret.encode(), body, "sha256").hexdigest()
    return any(
        hmac.compare_digest(headers.get(name, "").encode(errors="replace"), (prefix + expected).encode())
        for name, prefix in _SIGNATURES.items()
    )


def parse(body: bytes, headers: Mapping[str, str]) -> Event | None:
    """None for an event of no interest."""
    try:
        payload = fields.decode(_unwrapped(body))
        if not isinstance(payload, dict):
            raise fields.Malformed("it is not a JSON object")
        name = next((headers[header] for header in _EVENT_HEADERS if headers.get(header)), None)
        if name is None:
            raise fields.Malformed("no header names its event")
        is_wanted = name in _ACTIONS and fields.required(payload, "action", str) in _ACTIONS[name]
        if is_wanted or name in ("push", "delete"):
            return _read(name, payload)
    except fields.Malformed as error:
        hint = "Send a webhook of GitHub, Gitea or Forgejo, as JSON or as a form."
        raise UsageError("bad_webhook", f"the webhook cannot be read: {error}", hint) from None
    return None


def _unwrapped(body: bytes) -> bytes:
    """The body decides, not its content type: only the body is signed, and JSON never starts like this."""
    if not body.startswith(b"payload="):
        return body
    return unquote_to_bytes(body.removeprefix(b"payload=").partition(b"&")[0].replace(b"+", b" "))


def _read(name: str, payload: object) -> Event | None:
    origin = fields.name(payload, "repository.full_name", _SLUG), *fields.account(payload, "sender")
    match name:
        case "push":
            after = fields.commit(payload, "after")
            return Event("push", *origin, fields.name(payload, "ref", _REF), after if after.strip("0") else None)
        case "delete":  # Gitea sends no push for a deleted branch
            folder = "tags" if fields.required(payload, "ref_type", str) == "tag" else "heads"
            return Event("push", *origin, f"refs/{folder}/{fields.name(payload, 'ref', _SHORT_REF)}")
        case "merge_group":
            ref = fields.name(payload, "merge_group.head_ref", _REF)
            is_gone = fields.required(payload, "action", str) == "destroyed"
            return Event("merge_group", *origin, ref, None if is_gone else fields.commit(payload, f"{name}.head_sha"))
        case "check_run" | "check_suite":
            context = fields.name(payload, "check_run.name") if name == "check_run" else None
            return Event("rerun", *origin, commit=fields.commit(payload, f"{name}.head_sha"), context=context)
        case "workflow_job":
            labels = fields.optional(payload, f"{name}.labels", list) or ()
            is_ours = any(str(label).lower().startswith("keyrun-") for label in labels)
            return Event("job", *origin, run=fields.number(payload, f"{name}.run_id")) if is_ours else None
        case _:
            path = "pull_request.head.sha"
            head = fields.commit(payload, path) if fields.optional(payload, path, str) else None
            number = fields.number(payload, "pull_request.number", bits=31)
            return Event("pull_request", *origin, commit=head, pull_request=number)
