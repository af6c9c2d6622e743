"""Loopback stand-ins for the four package registries, built from their published protocols.

    with registries(repo) as served:                  # points the repo's environment at them
        wheel = served.pypi.publish("left", "1.0", {"left.py": "X = 1"}, requires=["right"])
        served.npm.publish("@acme/pad", "1.0.0", {"index.js": "…"}, dependencies={"other": "^1"})
        served.go.publish("example.test/lib", "v1.0.0", {"lib.go": "package lib"})
        served.crates.publish("tiny", "1.0.0", {"src/lib.rs": "…"}, dependencies={"other": "1"})

`publish` returns what a lockfile needs. Each registry also has `tamper(published)`, `down`, `status` and `requests`.
There is no checksum database: a Go task needs a complete go.sum, or GOSUMDB=off.
"""

import base64
import gzip
import hashlib
import html
import io
import json
import re
import threading
import zipfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

from tests.support.servers import tar

LONG_AGO = "2020-01-01T00:00:00.000Z"


@dataclass
class Published:
    name: str
    version: str
    path: str
    url: str
    data: bytes
    go_sum: str = ""
    """For a Go module: its two lines."""

    @property
    def filename(self):
        return self.path.rpartition("/")[2]

    @property
    def sha256(self):
        return hashlib.sha256(self.data).hexdigest()

    @property
    def integrity(self):
        return "sha512-" + base64.b64encode(hashlib.sha512(self.data).digest()).decode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        site = self.server.site
        path = unquote(self.path.partition("?")[0])
        site.requests.append(path)
        site.targets.append(self.path)
        site.authorizations.append(self.headers["Authorization"])
        if site.down:
            self.close_connection = True
            return
        status, headers, body = site.respond(path, self.headers)
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        """Clients hang up when they please."""


class Site:
    """A plain server of `files` and `redirects`, by path. Use it in a `with`."""

    def __init__(self, tls=None):
        self.files, self.redirects, self.types = {}, {}, {}
        self.requests, self.authorizations = [], []
        self.targets = []
        """As `requests`, but as they were sent."""
        self.down = False
        """Hangs up on every request."""
        self.status = None
        """Answers every request with this."""
        self.authorization = None
        """The header that it demands."""
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.site = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.host = f"127.0.0.1:{self._server.server_port}"
        self.url = f"{'https' if tls else 'http'}://{self.host}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def respond(self, path, headers):
        if self.status or (self.authorization and headers["Authorization"] != self.authorization):
            return self.status or 401, {}, b""
        if path in self.redirects:
            return 302, {"Location": self.redirects[path]}, b""
        if path not in self.files:
            return 404, {}, b""
        return 200, {"Content-Type": self.types.get(path, "application/octet-stream")}, self.files[path]

    def tamper(self, published):
        """Changes the file, and leaves the index as it was. Returns the new bytes."""
        if published.path.endswith(".zip"):  # Go hashes a module's files, not its archive
            buffer = io.BytesIO(published.data)
            with zipfile.ZipFile(buffer, "a") as archive:
                archive.writestr(f"{published.name}@{published.version}/extra.txt", "tampered")
            self.files[published.path] = buffer.getvalue()
        else:
            self.files[published.path] = published.data + b"\0"
        return self.files[published.path]

    def _put(self, name, version, path, data):
        self.files[path] = data
        return Published(name, version, path, self.url + path, data)


class Pypi(Site):
    """The simple repository API, as JSON or, with `html_only`, as HTML."""

    def __init__(self, tls=None):
        super().__init__(tls)
        self.index = f"{self.url}/simple/"
        self.html_only = False
        self._projects = {}

    def publish(self, name, version, files=None, requires=(), scripts=None):
        """A pure wheel. `scripts` maps commands to "module:function"."""
        module = re.sub(r"[-_.]+", "_", name).lower()
        info = f"{module}-{version}.dist-info"
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        entries = _encoded(files or {f"{module}.py": f'VERSION = "{version}"\n'})
        entries[f"{info}/METADATA"] = (metadata + "".join(f"Requires-Dist: {r}\n" for r in requires)).encode()
        entries[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: test\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        if scripts:
            lines = "".join(f"{command} = {target}\n" for command, target in scripts.items())
            entries[f"{info}/entry_points.txt"] = f"[console_scripts]\n{lines}".encode()
        record = [
            f"{path},sha256={base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip('=')},{len(data)}\n"
            for path, data in entries.items()
        ]
        entries[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
        return self.upload(f"{module}-{version}-py3-none-any.whl", _zip(entries))

    def upload(self, filename, data):
        """A wheel that exists already."""
        name, version = filename.split("-")[:2]
        name = re.sub(r"[-_.]+", "-", name).lower()
        published = self._put(name, version, f"/packages/{filename}", data)
        with zipfile.ZipFile(io.BytesIO(data)) as wheel:
            (metadata,) = (path for path in wheel.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", path))
            self.files[f"{published.path}.metadata"] = wheel.read(metadata)
        self._projects.setdefault(f"/simple/{name}/", {})[filename] = {
            "filename": filename,
            "url": f"../..{published.path}",
            "hashes": {"sha256": published.sha256},
            "core-metadata": {"sha256": hashlib.sha256(self.files[f"{published.path}.metadata"]).hexdigest()},
            "size": len(data),
            "upload-time": LONG_AGO,
        }
        return published

    def respond(self, path, headers):
        answer = super().respond(path, headers)
        if answer[0] != 404 or self.status or path not in self._projects:
            return answer
        files, kind = list(self._projects[path].values()), "application/vnd.pypi.simple.v1+json"
        if kind in headers.get("Accept", "") and not self.html_only:
            versions = sorted({file["filename"].split("-")[1] for file in files})
            page = {"meta": {"api-version": "1.1"}, "name": path.split("/")[2], "versions": versions, "files": files}
            return 200, {"Content-Type": kind}, json.dumps(page).encode()
        links = (
            f'<a href="{html.escape(file["url"])}#sha256={file["hashes"]["sha256"]}">{file["filename"]}</a>'
            for file in files
        )
        return 200, {"Content-Type": "text/html"}, f"<!DOCTYPE html><body>{''.join(links)}</body>".encode()


class Npm(Site):
    def publish(self, name, version, files=None, dependencies=None, **fields):
        """`fields` go into package.json."""
        manifest = {"name": name, "version": version, "dependencies": dependencies or {}, **fields}
        files = {"package.json": json.dumps(manifest), **(files or {"index.js": f'module.exports = "{version}";\n'})}
        return self.upload(manifest, _tgz("package", files))

    def upload(self, manifest, data):
        """A tarball that exists already, and its package.json."""
        name, version = manifest["name"], manifest["version"]
        published = self._put(name, version, f"/{name}/-/{name.rpartition('/')[2]}-{version}.tgz", data)
        dist = {"tarball": published.url, "integrity": published.integrity, "shasum": hashlib.sha1(data).hexdigest()}
        page = json.loads(self.files.get(f"/{name}", '{"versions": {}, "time": {}}'))
        page["versions"][version] = manifest | {"dist": dist}
        page["time"] |= dict.fromkeys(("created", "modified", version), LONG_AGO)
        self.files[f"/{name}"] = json.dumps(page | {"name": name, "dist-tags": {"latest": version}}).encode()
        self.types[f"/{name}"] = "application/json"
        return published


class GoProxy(Site):
    def publish(self, module, version, files=None, requires=None):
        """`requires` maps modules to versions."""
        required = "".join(f"require {name} {wanted}\n" for name, wanted in (requires or {}).items())
        package = re.sub(r"\W", "", module.rpartition("/")[2]).lower()
        files = files or {"lib.go": f'package {package}\n\nconst Version = "{version}"\n'}
        files = _encoded({"go.mod": f"module {module}\n\ngo 1.21\n{required}", **files})
        entries = {f"{module}@{version}/{path}": data for path, data in files.items()}
        folder = "/" + re.sub("[A-Z]", lambda capital: "!" + capital[0].lower(), module) + "/@v"
        published = self._put(module, version, f"{folder}/{version}.zip", _zip(entries))
        self.files[f"{folder}/{version}.mod"] = files["go.mod"]
        self.files[f"{folder}/{version}.info"] = json.dumps({"Version": version, "Time": LONG_AGO}).encode()
        self.files[f"{folder}/list"] = self.files.get(f"{folder}/list", b"") + f"{version}\n".encode()
        of_go_mod = _h1({"go.mod": files["go.mod"]})
        published.go_sum = f"{module} {version} {_h1(entries)}\n{module} {version}/go.mod {of_go_mod}\n"
        return published


class Crates(Site):
    """A sparse registry."""

    def __init__(self, tls=None):
        super().__init__(tls)
        self.index = f"sparse+{self.url}/index/"
        self.files["/index/config.json"] = json.dumps({"dl": f"{self.url}/files"}).encode()

    def publish(self, name, version, files=None, dependencies=None, features=None, manifest=""):
        """`dependencies` maps crates to requirements. `manifest` is added to Cargo.toml."""
        dependencies, features = dependencies or {}, features or {}
        toml = f'[package]\nname = "{name}"\nversion = "{version}"\nedition = "2021"\n'
        for table, values in (("dependencies", dependencies), ("features", features)):
            toml += f"[{table}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items())
        files = files or {"src/lib.rs": f'pub const VERSION: &str = "{version}";\n'}
        data = _tgz(f"{name}-{version}", {"Cargo.toml": toml + manifest, **files})
        published = self._put(name, version, f"/files/{name}/{version}/download", data)
        usual = {"features": [], "optional": False, "default_features": True, "target": None, "kind": "normal"}
        deps = [{"name": dep, "req": wanted, **usual} for dep, wanted in dependencies.items()]
        entry = {"name": name, "vers": version, "deps": deps, "cksum": published.sha256, "features": features}
        lower = name.lower()
        folder = {1: "1", 2: "2", 3: f"3/{lower[0]}"}.get(len(lower), f"{lower[:2]}/{lower[2:4]}")
        path = f"/index/{folder}/{lower}"
        self.files[path] = self.files.get(path, b"") + json.dumps(entry | {"yanked": False}).encode() + b"\n"
        return published


@dataclass
class Registries:
    pypi: Pypi
    npm: Npm
    go: GoProxy
    crates: Crates

    def __iter__(self):
        return iter((self.pypi, self.npm, self.go, self.crates))

    def point(self, env, secret=None):
        """Sets up `env` and its HOME as a user of these mirrors would. With `secret`, they all demand it."""
        home, login = Path(env["HOME"]), f"user:{secret}@" if secret else ""
        (home / ".cargo").mkdir(parents=True, exist_ok=True)
        env["PIP_INDEX_URL"] = env["UV_DEFAULT_INDEX"] = self.pypi.index.replace("//", f"//{login}")
        env["GOPROXY"], env["GOSUMDB"] = self.go.url.replace("//", f"//{login}"), "off"
        token = f"//{self.npm.host}/:_authToken={secret}\n" if secret else ""
        (home / ".npmrc").write_text(f"registry={self.npm.url}/\n{token}")
        (home / ".cargo/config.toml").write_text(
            f'[source.crates-io]\nreplace-with = "mirror"\n[registries.mirror]\nindex = "{self.crates.index}"\n'
        )
        if secret:
            (home / ".cargo/credentials.toml").write_text(f'[registries.mirror]\ntoken = "{secret}"\n')
            self.pypi.authorization = self.go.authorization = f"Basic {base64.b64encode(login[:-1].encode()).decode()}"
            self.npm.authorization, self.crates.authorization = f"Bearer {secret}", secret


@contextmanager
def registries(repo=None, secret=None):
    with ExitStack() as stack:
        served = Registries(*(stack.enter_context(kind()) for kind in (Pypi, Npm, GoProxy, Crates)))
        if repo:
            served.point(repo.env, secret)
        yield served


def _encoded(files):
    return {path: data if isinstance(data, bytes) else data.encode() for path, data in files.items()}


def _zip(entries):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, data in entries.items():
            archive.writestr(zipfile.ZipInfo(path), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _tgz(folder, files):
    return gzip.compress(tar({f"{folder}/{path}": data for path, data in _encoded(files).items()}), mtime=0)


def _h1(files):
    listing = "".join(f"{hashlib.sha256(data).hexdigest()}  {path}\n" for path, data in sorted(files.items()))
    return "h1:" + base64.b64encode(hashlib.sha256(listing.encode()).digest()).decode()
