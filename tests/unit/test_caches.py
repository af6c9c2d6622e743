import hashlib
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

from keyrun.execute.caches import TaskCaches
from keyrun.store.settings import Settings
from keyrun.store.store import Store

NO_OVERLAYS = SimpleNamespace(max_layers=lambda _: 0)
MANIFEST = SimpleNamespace(
    contract=1, environment=("linux/amd64", "root", "go"), recipe=SimpleNamespace(caches=["go-build"])
)


def go_entry(action, output, written=None):
    digest = hashlib.sha256(output).hexdigest()
    record = f"v1 {action * 64} {digest} {len(output):20} {1:20}\n".encode()
    return {f"{action * 2}/{action * 64}-a": record, f"{digest[:2]}/{digest}-d": written or output}


def test_without_overlays_a_task_gets_a_copy_and_only_sound_entries_return(tmp_path):
    sound = go_entry("a", b"object")
    unsound = go_entry("b", b"a longer object", b"a lon") | go_entry("c", b"go index v2\n")
    with Store(Settings(str(tmp_path / "home"), "", 0, 0, 0)) as store, ExitStack() as cleanup:

        def start(name):
            (tmp_path / name).mkdir()
            caches = TaskCaches(store, NO_OVERLAYS, MANIFEST, str(tmp_path / name), cleanup)
            assert caches.mounts[0].layer is None
            return caches, Path(caches.mounts[0].source)

        caches, folder = start("first")
        for path, data in (sound | unsound).items():
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_bytes(data)
        caches.keep_new_entries()
        folder = start("second")[1]
        assert {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob("*/*")} == sound
