"""Servers on loopback: plain files, and a conda channel of tiny packages."""

import hashlib
import io
import json
import tarfile
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from keyrun.model.environment import CONDA_SUBDIRS
from keyrun.toolchains.host import host_platform


class Handler(SimpleHTTPRequestHandler):
    def send_head(self):
        del self.headers["If-Modified-Since"]  # files change several times a second here
        return super().send_head()

    def end_headers(self):
        self.send_header("Cache-Control", "no-cache")
        super().end_headers()

    def guess_type(self, path):
        return "application/vnd.oci.image.manifest.v1+json" if "/manifests/" in path else super().guess_type(path)

    def log_message(self, *_):
        pass


@contextmanager
def serve(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
            thread.join()


def tar(entries, mode="w"):
    """A value is a file's bytes, None for a folder, or a dict of TarInfo fields."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, value in entries.items():
            info = tarfile.TarInfo(name)
            info.mode = 0o755
            if isinstance(value, bytes):
                info.size = len(value)
            else:
                for field, setting in (value or {"type": tarfile.DIRTYPE}).items():
                    setattr(info, field, setting)
            archive.addfile(info, io.BytesIO(value) if isinstance(value, bytes) else None)
    return buffer.getvalue()


class Channel:
    """Stands in for conda-forge, in the repodata and package formats that conda documents."""

    subdir = CONDA_SUBDIRS[host_platform()]

    def __init__(self, folder):
        self.folder = folder / "conda-forge"
        self.records = {}
        self._write_index()

    def publish(self, name, version, depends=()):
        """The package holds one program, which prints its name and version."""
        script = f"#!/bin/sh\necho {name} {version}\n".encode()
        index = {"name": name, "version": version, "build": "0", "build_number": 0, "subdir": self.subdir}
        index["depends"] = list(depends)
        path = {"_path": f"bin/{name}", "path_type": "hardlink", "size_in_bytes": len(script)}
        path["sha256"] = hashlib.sha256(script).hexdigest()
        entries = {
            "info/index.json": json.dumps(index).encode(),
            "info/paths.json": json.dumps({"paths": [path], "paths_version": 1}).encode(),
            f"bin/{name}": script,
        }
        data = tar(entries, "w:bz2")
        file = self.folder / self.subdir / f"{name}-{version}-0.tar.bz2"
        file.write_bytes(data)
        self.records[file.name] = index | {"sha256": hashlib.sha256(data).hexdigest(), "size": len(data)}
        self._write_index()
        return file

    def _write_index(self):
        for subdir, records in ((self.subdir, self.records), ("noarch", {})):
            (self.folder / subdir).mkdir(parents=True, exist_ok=True)
            index = {"info": {"subdir": subdir}, "packages": records}
            (self.folder / subdir / "repodata.json").write_text(json.dumps(index))
