import hmac
import json
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode

import pytest

from keyrun.forge.protocol import Event
from keyrun.forge.webhooks import is_signed, parse
from keyrun.model.errors import UsageError

CORPUS = Path(__file__).resolve().parents[3] / "shared/corpora/github-webhooks"
SHA = "a1" * 20
ORIGIN = {"repository": {"full_name": "o/r"}, "sender": {"login": "helper[bot]", "type": "Bot"}}
FROM = ("o/r", "helper[bot]", True)
PULL = {"pull_request": {"number": 7, "head": {"sha": SHA}}}
GROUP = {"merge_group": {"head_ref": "refs/heads/queue", "head_sha": SHA}}
EXAMPLES = [
    ("push", {"ref": "refs/heads/é+1", "after": SHA}, Event("push", *FROM, "refs/heads/é+1", SHA)),
    ("push", {"ref": "refs/heads/a", "after": "0" * 64}, Event("push", *FROM, "refs/heads/a")),
    ("delete", {"ref": "v1", "ref_type": "tag"}, Event("push", *FROM, "refs/tags/v1")),
    ("pull_request", PULL | {"action": "edited"}, Event("pull_request", *FROM, None, SHA, 7)),
    ("pull_request_sync", PULL | {"action": "synchronized"}, Event("pull_request", *FROM, None, SHA, 7)),
    ("pull_request", PULL | {"action": "labeled"}, None),
    ("merge_group", GROUP | {"action": "destroyed"}, Event("merge_group", *FROM, "refs/heads/queue")),
    (
        "check_run",
        {"action": "rerequested", "check_run": {"name": "keyrun/unit tests", "head_sha": SHA}},
        Event("rerun", *FROM, commit=SHA, context="keyrun/unit tests"),
    ),
    ("check_suite", {"action": "rerequested", "check_suite": {"head_sha": SHA}}, Event("rerun", *FROM, commit=SHA)),
    ("check_suite", {"action": "requested"}, None),
    ("check_run", {"action": "completed"}, None),
    ("ping", {}, None),
]


def read(event, payload):
    return parse(json.dumps(payload).encode(), {"x-github-event": event})


@pytest.mark.parametrize(
    ("header", "prefix"), [("x-hub-signature-256", "sha256="), ("x-gitea-signature", ""), ("x-forgejo-signature", "")]
)
def test_a_signature_covers_the_secret_and_the_body(header, prefix):
    def signed(secret):
        return {header: prefix + hmac.new(secret, b"{}", "sha256").hexdigest()}

    assert is_signed("s", b"{}", signed(b"s"))
    assert not is_signed("s", b"{} ", signed(b"s"))
    assert not is_signed("other", b"{}", signed(b"s"))
    assert not is_signed("", b"{}", signed(b""))
    assert not any(is_signed("s", b"{}", {header: value}) for value in ("", prefix, "é", "\udc80"))


def test_sha1_is_not_enough():
    assert not is_signed("s", b"{}", {"x-hub-signature": "sha1=" + hmac.new(b"s", b"{}", "sha1").hexdigest()})


@pytest.mark.parametrize(("event", "payload", "expected"), EXAMPLES)
def test_events_are_read_from_json_and_from_forms(event, payload, expected):
    text = json.dumps(ORIGIN | payload, ensure_ascii=False)
    for header in ("x-github-event", "x-gitea-event", "x-forgejo-event"):
        assert parse(text.encode(), {header: event}) == expected
        assert parse(urlencode({"payload": text}).encode(), {header: event}) == expected


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"null", b"{}", b"\xff\xfe{", b"payload=", b"payload=%ff", b"[" * 100_000, b"1" * 5000]
    + [
        json.dumps(ORIGIN | {"ref": ref, "after": SHA}).encode()
        for ref in ("--all", "refs/a:b", "refs/\0", "refs/\ud800")
    ]
    + [json.dumps(ORIGIN | {"ref": "refs/heads/a", "after": after}).encode() for after in ("HEAD", SHA + "\n", 1)],
    ids=lambda body: ascii(body[-30:]),
)
def test_a_malformed_body_is_a_usage_error(body):
    with pytest.raises(UsageError) as raised:
        parse(body, {"x-github-event": "push"})
    assert raised.value.code == "bad_webhook"


def damaged(value):
    yield from (None, True, -1, 2**70, 1.5, "", "\ud800", [], [1], {})
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from (value | {key: other} for other in damaged(inner))


@pytest.mark.parametrize(("event", "payload"), [example[:2] for example in EXAMPLES])
def test_no_value_in_any_field_raises_anything_else(event, payload):
    for body in damaged(ORIGIN | payload):
        with suppress(UsageError):
            if found := read(event, body):
                assert found.pull_request in (None, 7) and found.commit in (None, SHA)
                assert found.repository == "o/r" and found.sender.isprintable()


@pytest.mark.skipif(not CORPUS.exists(), reason="the recorded GitHub webhooks are not beside this checkout")
def test_recorded_github_webhooks():
    found = {
        f"{path.parent.name}/{path.name.removesuffix('.json')}": parse(
            path.read_bytes(), {"x-github-event": path.parent.name}
        )
        for path in CORPUS.glob("*/*.json")
    }
    for name, event in found.items():
        kind = name.partition("/")[0]
        assert (event and event.kind) == (None if kind.startswith("workflow") else kind), name
    origin = "Codertocat/Hello-World", "Codertocat", False
    assert found["push/payload"] == Event("push", *origin, "refs/tags/simple-tag", None)
    pushed = "6113728f27ae82c7b1a177c8d03f9e96e0adf246"
    assert found["push/with-new-branch.payload"] == Event("push", *origin, "refs/heads/master", pushed)
    head = "ec26c3e57ca3a959ca5aad62de7213c562f8c821"
    assert found["pull_request/synchronize.payload"] == Event("pull_request", *origin, None, head, 2)
    queued = found["merge_group/checks_requested.payload"]
    assert queued.ref.startswith("refs/heads/gh-readonly-queue/main/")
    assert queued.commit == "2ffea6db159f6b6c47a24e778fb9ef40cf6b1c7d"
