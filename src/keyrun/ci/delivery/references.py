"""Finding and replacing an artifact's references in a file of any format. Every other byte stays. No I/O."""

import difflib
import re
from collections.abc import Sequence

from keyrun.ci.delivery.values import Artifact

_DIGEST = rb"sha256:[0-9a-f]{64}"
_TAG = rb":\w[\w.-]{0,127}"


def found_in(data: bytes, artifact: Artifact) -> list[re.Match[bytes]]:
    """Group 1 is what follows the image's name, or on a marked line the digest alone.

    A bare name is left, for Helm and Kustomize keep its digest in another field."""
    image, name = (re.escape(each.encode()) for each in (artifact.image, artifact.name))
    named = rb"(?:(?<![\w./-])|(?<=://))%b((?:%b)?@%b|%b)(?![\w./:@${-])" % (image, _TAG, _DIGEST, _TAG)
    marked = rb"(%b)(?![0-9a-f])(?=[^\n]*(?:#|//)[ \t]*keyrun:[ \t]*%b(?![\w./-]))" % (_DIGEST, name)
    whole = list(re.finditer(named, data))
    alone = (m for m in re.finditer(marked, data) if not any(m.end() == each.end() for each in whole))
    return sorted((m for m in (*whole, *alone) if not _is_commented_out(data, m.start())), key=lambda m: m.start())


def said_in(data: bytes, artifact: Artifact) -> tuple[str, ...]:
    return tuple(each[1].decode() for each in found_in(data, artifact))


def pinned(data: bytes, artifacts: Sequence[Artifact]) -> bytes:
    for artifact in artifacts:
        for each in reversed(found_in(data, artifact)):
            data = _replaced(data, each, artifact.digest if each[0] == each[1] else f"@{artifact.digest}")
    return data


def restored(data: bytes, artifacts: Sequence[Artifact], before: Sequence[Sequence[str]]) -> bytes:
    """A reference that somebody has changed since is left. One that has been added gets what its like had."""
    for artifact, earlier in zip(artifacts, before, strict=True):
        now = found_in(data, artifact)
        for position, each in reversed(list(enumerate(now))):
            ordered = [earlier[position], *earlier] if len(now) == len(earlier) else earlier
            alike = (text for text in ordered if text.startswith("sha256:") == (each[0] == each[1]))
            if artifact.digest.encode() in each[1] and (text := next(alike, None)):
                data = _replaced(data, each, text)
    return data


def difference(path: str, old: bytes, new: bytes) -> str:
    """Without the lines around, which whoever reads the delivery may not be allowed to see."""
    lines = (each.decode(errors="replace").splitlines() for each in (old, new))
    changed = difflib.unified_diff(next(lines), next(lines), path, path, n=0, lineterm="")
    return "\n".join(line[:500] for line in changed)[:20_000]


def _replaced(data: bytes, reference: re.Match[bytes], text: str) -> bytes:
    return data[: reference.start(1)] + text.encode() + data[reference.end(1) :]


def _is_commented_out(data: bytes, position: int) -> bool:
    before = re.sub(
        rb"""(?<!\w)(?:"(?:[^"\\]|\\.)*(?:"|$)|'[^']*(?:'|$))""",
        b"_",
        data[data.rfind(b"\n", 0, position) + 1 : position],
    )
    return bool(re.search(rb"(?:^|\s|\xef\xbb\xbf)(?:#|//)", before))
