"""Freezes, and the references in an environment's files."""

from datetime import datetime

import pytest

from keyrun.ci.delivery import freezes, references
from keyrun.ci.delivery.values import Artifact

OLD, NEW = f"sha256:{'0' * 64}", f"sha256:{'1' * 64}"
WEB = Artifact("web", "image", None, "reg.example/a/web", NEW)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("image: IMAGE:1.2\n", "image: IMAGE@NEW\n"),
        ('\ufeff{"image":"IMAGE@OLD"}', '\ufeff{"image":"IMAGE@NEW"}'),
        ("a: 'IMAGE:v1@OLD' # pinned\r\n\tb: oci://IMAGE:x\r\n", "a: 'IMAGE@NEW' # pinned\r\n\tb: oci://IMAGE@NEW\r\n"),
        ("newName: IMAGE\r\ndigest: OLD #keyrun:web \r\n", "newName: IMAGE\r\ndigest: NEW #keyrun:web \r\n"),
        ('digest = "OLD" // keyrun: web', 'digest = "NEW" // keyrun: web'),
        ("image: IMAGE@OLD # keyrun: web", "image: IMAGE@NEW # keyrun: web"),
        ('{"a":"IMAGE:1","note":"see #12","b":"IMAGE:1"}', '{"a":"IMAGE@NEW","note":"see #12","b":"IMAGE@NEW"}'),
        ("digest: OLD # keyrun: web (prod)", "digest: NEW # keyrun: web (prod)"),
        ("x: 'a' # it's \"IMAGE:1\"", None),
        ("# image: IMAGE:old\nx: 1 # was IMAGE:older\n", None),
        ("IMAGE-two:1 IMAGE/deeper:1 other.IMAGE:1 mirror/IMAGE:1 IMAGE:${TAG} IMAGE:v${TAG} IMAGE:v{{.Tag}}", None),
        ("digest: OLD # keyrun: web-two\n# keyrun: web\n", None),
    ],
)
def test_only_the_references_change_and_they_can_be_put_back(before, after):
    def filled(text):
        return text.replace("IMAGE", WEB.image).replace("OLD", OLD).replace("NEW", NEW).encode() + b"\n# caf\xe9"

    old, new = filled(before), references.pinned(filled(before), [WEB])
    assert new == filled(after or before) == references.pinned(new, [WEB])
    assert references.restored(new, [WEB], [references.said_in(old, WEB)]) == old


def test_a_rollback_leaves_what_somebody_has_changed_since():
    now = f"a: {WEB.image}:hotfix\nb: {WEB.reference}\nc: {WEB.reference}\n".encode()
    assert references.restored(now, [WEB], [[":1"]]) == now.replace(f"@{NEW}".encode(), b":1")


@pytest.mark.parametrize(
    ("freeze", "inside", "outside"),
    [
        ("2026-12-24", "2026-12-24T23:59Z", "2026-12-25T00:00Z"),
        ("2026-12-20 .. 2027-01-04", "2027-01-04T12:00Z", "2026-12-19T23:59Z"),
        ("2026-12-20T18:00+01:00..2026-12-21 08:00", "2026-12-20T17:00Z", "2026-12-21T08:00Z"),
        ("Fri..monday", "2026-12-28T23:00Z", "2026-12-29T00:00Z"),
        ("sat", "2026-12-27T00:30+01:00", "2026-12-26T00:30+01:00"),
    ],
)
def test_a_freeze_covers(freeze, inside, outside):
    assert [freezes.covers(freeze, datetime.fromisoformat(each)) for each in (inside, outside)] == [True, False]


@pytest.mark.parametrize(
    "text",
    ["", "12/24/2026", "2026-13-01", "fri..2026-12-24", "2027-01-04..2026-12-20", "2026-12-24T10:00", "2026-12-24.."],
)
def test_what_is_no_freeze_is_refused(text):
    with pytest.raises(ValueError, match="freeze"):
        freezes.covers(text, datetime.fromisoformat("2026-12-24T00:00Z"))
