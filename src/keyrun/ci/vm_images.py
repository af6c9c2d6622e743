"""The server's microVM images. A new one goes to the canaries, then to all, and back if its guests fail."""

import os
import time
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from keyrun.auth.audit_log import note
from keyrun.auth.roles import OPERATOR, Caller
from keyrun.ci import holdings, jobs
from keyrun.ci.hub import Hub
from keyrun.ci.rows import Worker
from keyrun.ci.values import ImageState, ServerImage, ServerImages
from keyrun.db.table import Table
from keyrun.model.errors import UsageError
from keyrun.model.times import timestamp
from keyrun.model.trust import Origin
from keyrun.model.vm_image import About, digest_of_image
from keyrun.remote.messages import ImageOffer, ImageOrder
from keyrun.sandbox.vm.images import Images
from keyrun.signing import vm_image

OWNER = Origin("", "local", "vm")
"""Of the images' blobs."""

_IS_LIVE = "state IN ('canary', 'current', 'previous')"
_LISTED = 50
_TOLERATED = 0.1
"""Of its tasks. An image that has long served is not rolled back for what one bad host does."""


class Row(NamedTuple):
    digest: str
    platform: str
    envelope: str
    state: ImageState
    why: str
    changed_at: float
    tasks: int = 0
    failures: int = 0

    @property
    def about(self) -> About:
        return vm_image.claimed(self.envelope.encode())


IMAGES = Table("vm_images", Row, "digest")


def trusted_keys(hub: Hub) -> list[str]:
    return sorted({*hub.config.vm.keys, *Images(os.path.dirname(hub.home.folder)).own_keys})


def check_signature(hub: Hub, envelope: str) -> About:
    try:
        return vm_image.verified(envelope.encode(), trusted_keys(hub))
    except ValueError as error:
        hint = "Build it on the server's machine, or add its builder's key to `keys` under [vm] in keyrun.toml."
        raise UsageError("bad_image", f"the image is refused: {error}", hint) from None


def lacking_parts(hub: Hub, caller: Caller, envelope: str) -> list[str]:
    caller.require_every_repository("change microVM images")
    return holdings.missing(hub, OWNER, list(check_signature(hub, envelope).parts.values()))


def add(hub: Hub, caller: Caller, envelope: str) -> ServerImages:
    """A platform's first image has nothing to fall back on, and goes to all workers at once."""
    if lacking_parts(hub, caller, envelope):
        raise UsageError("bad_image", "the image's parts have not all been sent", "Push it again.")
    about = check_signature(hub, envelope)
    with hub.db.transaction():
        live = _live(hub, about.platform)
        if (digest := digest_of_image(about)) not in (row.digest for name, row in live.items() if name != "previous"):
            if canary := live.get("canary"):
                _move(hub, caller, canary, "retired", "a newer image was pushed")
            hub.db.execute("DELETE FROM vm_images WHERE digest = ?", (digest,))
            IMAGES.insert(hub.db, row := Row(digest, about.platform, envelope, "retired", "", 0))
            _move(hub, caller, row, "canary" if "current" in live else "current", f"pushed by {caller.name}")
        IMAGES.update(hub.db, digest, envelope=envelope)  # it may have been signed again, with a new key
    return listing(hub)


def decide(hub: Hub, caller: Caller, name: str, what: Literal["promote", "rollback"]) -> ServerImages:
    caller.require_every_repository("change microVM images")
    with hub.db.transaction():
        row = _named(hub, name)
        if what == "promote" and row.state == "canary":
            _promote(hub, caller, row, f"promoted by {caller.name}")
        elif what == "promote" or not _roll_back(hub, caller, row, f"rolled back by {caller.name}"):
            allowed = "a canary" if what == "promote" else "a canary, or a current image that has one before it"
            message = f"the image {row.digest[:12]} is {row.state.replace('_', ' ')}"
            raise UsageError("conflict", message, f"`keyrun vm {what}` takes {allowed}.")
    return listing(hub)


def count_task(hub: Hub, digest: str) -> None:
    """In a transaction, for a task whose guest saw it through."""
    hub.db.execute("UPDATE vm_images SET tasks = tasks + 1 WHERE digest = ?", (digest,))
    row = IMAGES.find(hub.db, digest)
    if row and row.state == "canary" and row.tasks >= hub.config.vm.promote_after > 0:
        _promote(hub, OPERATOR, row, f"promoted after {row.tasks} tasks on the canaries")


def count_failures(hub: Hub, worker: Worker, digests: Sequence[str]) -> None:
    """In a transaction. Each failed where the image before it then did not, so no task's own fault counts."""
    for digest in digests:
        row = IMAGES.find(hub.db, digest)
        if row and row == _wanted(hub, worker)[0]:
            IMAGES.update(hub.db, digest, failures=(failures := row.failures + 1))
            if failures >= max(hub.config.vm.roll_back_after, _TOLERATED * row.tasks):
                _roll_back(hub, OPERATOR, row, f"{failures} of its guests failed, the last on {worker.name}")


def order_for(hub: Hub, worker: Worker) -> ImageOrder | None:
    wanted, fallback = _wanted(hub, worker)
    return ImageOrder(wanted.digest, fallback.digest if fallback else None) if wanted else None


def current_for(hub: Hub, platform: str) -> ImageOrder | None:
    """A pool's hosts are no canaries."""
    current = _live(hub, platform).get("current")
    return ImageOrder(current.digest, None) if current else None


def offer(hub: Hub, name: str | None, platform: str | None) -> ImageOffer:
    row = _named(hub, name) if name else _live(hub, platform or "").get("current")
    if row is None or row.state in ("retired", "rolled_back"):
        raise UsageError(
            "unknown_image", "the server has no such microVM image in use", "See `keyrun vm list --remote`."
        )
    return ImageOffer(row.digest, row.envelope, trusted_keys(hub))


def part(hub: Hub, name: str, which: str) -> Iterator[bytes]:
    digest = vm_image.claimed(offer(hub, name, None).envelope.encode()).parts[which]
    if not hub.blobs.is_sound(digest):
        hub.db.execute("DELETE FROM blobs WHERE digest = ?", (digest,))
        raise UsageError("unknown_image", f"the server has lost this image's {which}", "Push the image again.")
    return hub.blobs.chunks(digest)


def blobs_in_use(hub: Hub) -> list[str]:
    return [digest for row in IMAGES.select(hub.db, _IS_LIVE) for digest in row.about.parts.values()]


def listing(hub: Hub) -> ServerImages:
    workers, listed = jobs.online_workers(hub), []
    for row in IMAGES.select(hub.db, f"1 = 1 ORDER BY {_IS_LIVE} DESC, number DESC LIMIT {_LISTED}"):
        on = [worker.name for worker in workers if worker.vm and worker.vm.image == row.digest]
        about = row.digest, row.platform, row.about.kernel_version, row.state, row.why, timestamp(row.changed_at)
        listed.append(ServerImage(*about, row.tasks, row.failures, on))
    return ServerImages(listed, list(hub.config.vm.required))


def _wanted(hub: Hub, worker: Worker) -> tuple[Row | None, Row | None]:
    """With the image to fall back on."""
    live = _live(hub, worker.platform)
    if "canary" in live and _is_canary(hub, worker):
        return live["canary"], live.get("current")
    return live.get("current"), live.get("previous")


def _is_canary(hub: Hub, worker: Worker) -> bool:
    """Where no worker has been made one, it is the first of those that run forks, which are sure to use an image."""
    peers = [
        each for each in jobs.online_workers(hub) if each.platform == worker.platform and each.vm and each.vm.image
    ]
    if worker.is_canary or any(each.is_canary for each in peers):
        return worker.is_canary
    if not peers:  # the current image may be one that boots nowhere
        return bool(worker.vm and worker.vm.problem)
    return (
        worker.id
        == min(peers, key=lambda w: (w.isolation != "microvm", w.tier != "untrusted", w.tier != "mixed", w.id)).id
    )


def _live(hub: Hub, platform: str) -> dict[ImageState, Row]:
    return {row.state: row for row in IMAGES.select(hub.db, f"platform = ? AND {_IS_LIVE}", platform)}


def _named(hub: Hub, name: str) -> Row:
    found = IMAGES.select(hub.db, "substr(digest, 1, ?) = ? LIMIT 2", len(name), name.lower())
    if len(found) != 1:
        message = f'{"several" if found else "no"} microVM images start with "{name}"'
        raise UsageError("unknown_image", message, "See `keyrun vm list --remote`.")
    return found[0]


def _promote(hub: Hub, caller: Caller, row: Row, why: str) -> None:
    live = _live(hub, row.platform)
    if previous := live.get("previous"):
        _move(hub, caller, previous, "retired", "two newer images have been promoted")
    _move(hub, caller, live["current"], "previous", f"replaced by {row.digest[:12]}")
    _move(hub, caller, row, "current", why)


def _roll_back(hub: Hub, caller: Caller, row: Row, why: str) -> bool:
    previous = _live(hub, row.platform).get("previous")
    if row.state == "current" and previous:
        _move(hub, caller, previous, "current", f"in place of {row.digest[:12]}")
    elif row.state != "canary":
        return False
    _move(hub, caller, row, "rolled_back", why)
    return True


def _move(hub: Hub, caller: Caller, row: Row, state: ImageState, why: str) -> None:
    IMAGES.update(hub.db, row.digest, state=state, why=why, changed_at=time.time())
    note(hub.db, caller, f"vm.{state}", f"{row.digest[:12]} for {row.platform}: {why}")
