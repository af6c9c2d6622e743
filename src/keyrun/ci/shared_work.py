"""What the plans of one repository have worked out, kept in memory for the next. Commits differ in little of it."""

from functools import lru_cache

from keyrun.define.load import Evaluated
from keyrun.model.files import Node
from keyrun.model.ids import GitId
from keyrun.plan.manifest import Manifest, encode_own

_REPOSITORIES, _MOST_BYTES = 4, 48 << 20
_BYTES_PER_ENTRY, _BYTES_PER_TASK = 250, 1500


class SharedWork:
    """Each value follows from its key alone, or is checked when it is used. So none can be stale."""

    def __init__(self) -> None:
        self.trees: dict[GitId, dict[str, Node]] = {}
        self.evaluated: dict[str, Evaluated] = {}
        self.affected: dict[str, frozenset[str]] = {}
        """By run."""
        self._encoded: dict[tuple[object, ...], bytes] = {}
        self._encoded_bytes = 0

    def encode_own(self, manifest: Manifest) -> bytes:
        key = manifest.recipe, manifest.environment, manifest.contract, *manifest.inputs.items()
        if (own := self._encoded.get(key)) is None:
            own = self._encoded[key] = encode_own(manifest)
            self._encoded_bytes += 3 * len(own)  # with its key
        return own

    @property
    def is_full(self) -> bool:
        entries = sum(map(len, [*self.trees.values()])) + sum(1 + len(each) for each in [*self.affected.values()])
        tasks = sum(len(each.definitions.tasks) for each in [*self.evaluated.values()])
        return self._encoded_bytes + entries * _BYTES_PER_ENTRY + tasks * _BYTES_PER_TASK > _MOST_BYTES


def shared_work(mirror: str) -> SharedWork:
    """A full one is replaced, and not emptied: plans under way still use it."""
    holder = _holder(mirror)
    if holder[0].is_full:
        holder[0] = SharedWork()
    return holder[0]


@lru_cache(_REPOSITORIES)
def _holder(mirror: str) -> list[SharedWork]:
    return [SharedWork()]
