"""A scaled site whose every server and worker has a small disk and a clock of its own, and is restarted if it exits."""

import os
import shutil
import subprocess
import threading
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from obstore.store import S3Store

from tests.faults.clock import Clock
from tests.faults.relay import Relay
from tests.support.services import kill_tree
from tests.support.site import Process, Site

SETTINGS = {"lease": "5s", "poll_forge": "6s", "await_pull_request": "3s", "audit_sample": 0}
TIERS = ("protected", "shared", "shared", "protected")


class Machine:
    def __init__(self, process, cleanup):
        self.name, self.process = process.home.parent.name, process
        self.exits = 0
        """By itself, and not by a fault."""
        self._power = threading.Lock()
        self.clock = Clock(process)
        process.command = [*self._mount_disk(cleanup), *process.command]

    def _mount_disk(self, cleanup):
        """Over its home, in a mount namespace. Returns the command that enters that."""
        home, as_root = self.process.home, os.geteuid() == 0
        home.mkdir(exist_ok=True)
        script = 'mount -t tmpfs -o size=256m disk "$0" && echo ready && read _'
        argv = ["unshare", "--mount", *([] if as_root else ["--map-root-user"]), "sh", "-c", script, home]
        holder = cleanup.enter_context(subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holder.stdout.readline() == b"ready\n"
        self.disk = Path(f"/proc/{holder.pid}/root{home}")
        assert shutil.disk_usage(self.disk).total == 256 << 20, "only a disk of its own may be filled"
        shutil.copytree(home, self.disk, dirs_exist_ok=True)
        return [
            "nsenter",
            f"--target={holder.pid}",
            "--mount",
            *([] if as_root else ["--user", "--preserve-credentials"]),
        ]

    def keep_running(self):
        if self._power.acquire(blocking=False):
            if self.process.process.poll() is not None:
                self.exits += 1
                self.process.start()
            self._power.release()

    @contextmanager
    def killed(self):
        """With all that it has started, as by a power cut."""
        with self._power:
            kill_tree(self.process.process.pid)
            self.process.process.wait()
            try:
                yield
            finally:
                self.process.start()

    @contextmanager
    def full(self, free):
        filler = self.disk / "filler"
        try:
            with filler.open("wb") as stream:
                while (excess := shutil.disk_usage(self.disk).free - free) > 0:
                    # In halves, since others are writing too.
                    os.posix_fallocate(stream.fileno(), os.fstat(stream.fileno()).st_size, max(excess // 2, 1))
            yield
        finally:
            filler.unlink()


class FragileSite(Site):
    def __init__(self, folder, postgres, minio):
        super().__init__(folder, database=postgres.new_database(), minio=minio, **SETTINGS)
        self.postgres, self.tiers, self.may_log_errors = postgres, TIERS, True
        keys = {"access_key_id": minio.access_key, "secret_access_key": minio.secret_key}
        place = {"endpoint": minio.endpoint, "region": minio.region, "client_options": {"allow_http": True}}
        self.bucket = S3Store.from_url(self.settings["bucket"]["url"], **keys, **place)
        self.machines, self.relays = {}, {}
        self._cleanup, self._closing = ExitStack(), threading.Event()
        self._supervisor = threading.Thread(target=self._supervise)

    def __enter__(self):
        for server in self.servers:
            self._house(server)
        super().__enter__()
        self._supervisor.start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        if self._supervisor.is_alive():
            self._supervisor.join()
        with self._cleanup, closing(self.http):
            for each in (*self.workers, *self.servers):
                if each.process:
                    each.stop()

    def add_worker(self, tier):
        name = f"worker-{len(self.workers)}"
        relay = self._cleanup.enter_context(closing(Relay([urlsplit(each.url).port for each in self.servers])))
        env = self.env | {"KEYRUN_SERVER": relay.url, "KEYRUN_TOKEN": self.token("worker", tier=tier)}
        worker = Process(self.folder / name, env, "worker", "--name", name, "--cpus", 2, "--memory", "8GiB")
        self.relays[name] = relay
        self.workers.append(self._house(worker).start())

    def _house(self, process):
        machine = Machine(process, self._cleanup)
        self.machines[machine.name] = machine
        return process

    def _supervise(self):
        """As the manual's systemd units do."""
        while not self._closing.wait(1):
            for machine in self.machines.values():
                machine.keep_running()
