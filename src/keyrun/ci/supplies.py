"""What one task may be given: its own git objects and blobs, and nothing else of the repository."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cached_property, lru_cache

from keyrun.auth.roles import Caller, Forbidden
from keyrun.ci import holdings, leases
from keyrun.ci.accepting import spare_files
from keyrun.ci.hub import Hub
from keyrun.ci.large_files import large_file
from keyrun.ci.mirror import Mirror
from keyrun.ci.rows import CHANGES, REPOS, Job
from keyrun.model.files import FILE, FOLDER, SUBMODULE, File, Node, join
from keyrun.model.ids import Digest
from keyrun.plan.inputs import blob_id
from keyrun.plan.manifest import Manifest
from keyrun.source.files import SourceFiles
from keyrun.source.objects import Objects
from keyrun.store.trees import contents_of


class Supplies:
    def __init__(self, hub: Hub, job: Job, manifest: Manifest) -> None:
        """`job.change` must hold the manifest's inputs."""
        self._hub = hub
        self._job = job
        self._manifest = manifest
        self._repo = REPOS.get(hub.db, job.repository)
        self._mirror = Mirror(hub, self._repo)

    @cached_property
    def objects(self) -> frozenset[str]:
        hub, spec = self._hub, self._job.spec
        change = CHANGES.get(hub.db, self._job.change)
        if change.kind == "inquiry":  # its commits are on any branch
            self._mirror.fetch_branches()
        self._mirror.ensure(change)
        generated = {blob_id(hub.blobs.read(digest).decode(), spec.id_length) for digest in spec.generated}
        found = {file.content for file in spare_files(hub, self._job)}
        level: list[tuple[str, Node]] = list(self._manifest.inputs.items())
        with closing(Objects(self._mirror.repository, ())) as objects:
            while level:
                found.update(git_id for _, (_, git_id) in level)
                folders = [(path, git_id) for path, (mode, git_id) in level if mode == FOLDER]
                for path, commit in [(path, git_id) for path, (mode, git_id) in level if mode == SUBMODULE]:
                    self._mirror.fetch_submodule(path, commit)
                    folders.append((path, objects.tree_of(commit)))
                    found.add(folders[-1][1])
                objects.load_trees(tree for _, tree in folders)
                level = [
                    (join(path, name), node) for path, tree in folders for name, node in objects.entries(tree).items()
                ]
        return frozenset(found - generated)

    def pack(self, ids: Sequence[str]) -> bytes:
        if not self.objects.issuperset(ids):
            raise Forbidden("that is not an input of this task", "Ask only for the objects that are listed.")
        return self._mirror.pack_of(ids)

    def blobs(self, digests: Sequence[str]) -> Iterator[bytes]:
        spec = self._job.spec
        direct = {spec.environment, spec.search, *spec.generated, *self._manifest.deps}
        others = set(digests) - direct
        others -= self._files if others else set()
        if others and not others <= self._pointers.keys():
            raise Forbidden("that is not an input of this task", "Ask only for the blobs that it names.")
        for digest in others:
            large_file(self._hub, self._repo, digest, self._pointers[digest])
        return holdings.send(self._hub, digests)

    @cached_property
    def _pointers(self) -> dict[str, bytes]:
        candidates = [File("", FILE, git_id) for git_id in self.objects]
        with closing(Objects(self._mirror.repository, ())) as objects:
            return SourceFiles(self._mirror.repository, objects).large_files(candidates)

    @cached_property
    def _files(self) -> set[Digest]:
        return contents_of(self._hub.blobs, self._manifest.deps)


def of_lease(hub: Hub, caller: Caller, lease_id: str) -> Supplies:
    return _of_job(hub, leases.held(hub, caller, lease_id)[1])


@lru_cache(32)
def _of_job(hub: Hub, job: Job) -> Supplies:
    return Supplies(hub, job, leases.manifest_of(hub, job))
