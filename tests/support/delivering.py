"""Debian's registry and Prometheus on loopback, and an environment's repository on Gitea."""

import base64
import json
import os
import shutil
import subprocess
from contextlib import contextmanager, suppress

import httpx

from tests.support.prepare import PROGRAMS
from tests.support.repo import wait_until
from tests.support.services import answers, free_port, loopback_client, program, running

LOGIN = "pusher:a: secret"
_HASHED = "pusher:$2b$04$abcdefghijklmnopqrstuu4L2.8v27xO74Cqkib4zR0E8YKyKDOfK"
"""By bcrypt, which is all that the registry takes."""


class Registry:
    def __init__(self, port):
        self.host, self.url = f"127.0.0.1:{port}", f"http://127.0.0.1:{port}"

    def call(self, method, path, **options):
        accepted = {"accept": "application/vnd.oci.image.manifest.v1+json"} | options.pop("headers", {})
        with loopback_client(auth=tuple(LOGIN.split(":", 1))) as client:
            return client.request(method, f"{self.url}/v2/{path}", headers=accepted, **options)

    def is_up(self):
        with suppress(httpx.TransportError):
            return self.call("GET", "").is_success

    def tags(self, name):
        return sorted(self.call("GET", f"{name}/tags/list").json().get("tags") or ())

    def envelopes(self, reference):
        name, _, digest = reference.partition("/")[2].partition("@")
        layers = self.call("GET", f"{name}/manifests/{digest.replace(':', '-')}.att").json()["layers"]
        return [self.call("GET", f"{name}/blobs/{layer['digest']}").json() for layer in layers]

    def delete_provenance(self, reference):
        name, _, digest = reference.partition("/")[2].partition("@")
        found = self.call("GET", f"{name}/manifests/{digest.replace(':', '-')}.att").headers["docker-content-digest"]
        assert self.call("DELETE", f"{name}/manifests/{found}").status_code == 202

    def pull(self, reference, folder):
        skopeo = [
            json.loads(PROGRAMS.read_text())["skopeo"],
            "--insecure-policy",
            "copy",
            "--quiet",
            "--src-tls-verify=false",
        ]
        subprocess.run([*skopeo, f"--src-creds={LOGIN}", f"docker://{reference}", f"dir:{folder}"], check=True)
        return json.loads((folder / "manifest.json").read_text())


@contextmanager
def registry(folder):
    assert shutil.which("docker-registry"), "install docker-registry, as .ci/run does"
    server = Registry(free_port())
    (folder / "logins").write_text(f"{_HASHED}\n")
    settings = {"version": "0.1", "http": {"addr": server.host}, "log": {"level": "error"}}
    settings["storage"] = {"filesystem": {"rootdirectory": str(folder / "data")}, "delete": {"enabled": True}}
    settings["auth"] = {"htpasswd": {"realm": "tests", "path": str(folder / "logins")}}
    (folder / "config.yml").write_text(json.dumps(settings))
    with running(
        ["docker-registry", "serve", "config.yml"], {"PATH": os.environ["PATH"]}, folder / "log", server.is_up
    ):
        yield server


@contextmanager
def prometheus(folder):
    folder.mkdir()
    (folder / "prometheus.yml").write_text("{}")
    url = f"http://{(address := f'127.0.0.1:{free_port()}')}"
    with running(
        [program("prometheus"), f"--web.listen-address={address}"],
        {},
        folder / "log",
        lambda: answers(f"{url}/-/ready"),
    ):
        yield url


class Environment:
    """Its repository, and its settings on the server."""

    def __init__(self, hosted, registry_host, files, name="staging", through=None, **settings):
        self.gitea, self.project, self.name = hosted.gitea, hosted.project, name
        self.path, self.prefix = f"{hosted.path}-{name}", f"{registry_host}/{hosted.project.name}"
        url = self.gitea.new_repository(f"{self.project.name}-{name}").replace(
            self.gitea.url, through or self.gitea.url
        )
        texts = {path: text.replace("PREFIX", self.prefix).encode() for path, text in files.items()}
        made = [
            {"operation": "create", "path": path, "content": base64.b64encode(text).decode()}
            for path, text in texts.items()
        ]
        self.gitea.api("POST", f"{self.path}/contents", files=made)
        self.first = texts
        self.set(url=url, registry=self.prefix, registry_login=LOGIN, file=next(iter(files)), **settings)

    def set(self, status=200, **settings):
        return self.project.api("PUT", "/environments", status=status, body={"name": self.name, **settings})

    def file(self, path):
        return self.gitea.request("GET", f"{self.path}/raw/{path}").content

    def pulls(self):
        return sorted(self.gitea.api("GET", f"{self.path}/pulls?state=all&limit=50"), key=lambda pull: pull["number"])

    def merge_newest(self):
        path = f"{self.path}/pulls/{self.pulls()[-1]['number']}/merge"
        wait_until(lambda: self.gitea.request("POST", path, Do="squash").is_success, 0.2)

    def deliveries(self):
        listed = self.project.api("GET", "/deliveries", skipped=True)["deliveries"]
        return [each for each in listed if each["environment"] == self.name]

    def newest(self, saying="", seconds=60, **fields):
        """The newest delivery, once it is like this."""

        def found():
            return next((d for d in self.deliveries()[:1] if fields.items() <= d.items() and saying in d["why"]), None)

        try:
            return wait_until(found, 0.2, seconds)
        except AssertionError:
            raise AssertionError((self.deliveries()[:2], self.project.verified)) from None
