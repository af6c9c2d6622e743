"""A real Gitea on loopback."""

import os
import secrets
import subprocess
import threading
from contextlib import contextmanager

from tests.support.services import answers, free_port, loopback_client, program, running

SETTINGS = """\
WORK_PATH = {folder}
I_AM_BEING_UNSAFE_RUNNING_AS_ROOT = true
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
SQLITE_TIMEOUT = 30000
[security]
INSTALL_LOCK = true
PASSWORD_HASH_ALGO = pbkdf2_v1
[service]
DISABLE_REGISTRATION = true
[picture]
DISABLE_GRAVATAR = true
ENABLE_FEDERATED_AVATAR = false
[mirror]
ENABLED = false
[cron]
ENABLED = false
[cron.update_checker]
ENABLED = false
[actions]
ENABLED = true
DEFAULT_ACTIONS_URL = self
[indexer]
ISSUE_INDEXER_TYPE = db
[queue]
TYPE = channel
BATCH_LENGTH = 1
[webhook]
ALLOWED_HOST_LIST = loopback
"""


class Gitea:
    def __init__(self, port, client):
        self.url = f"http://127.0.0.1:{port}"
        self._client = client
        self.password = secrets.token_hex(16)
        self._tokens = {}
        self._lock = threading.Lock()

    def user(self, name):
        """The token of an ordinary user, who is made on first use."""
        with self._lock:
            if name not in self._tokens:
                account = {"username": name, "email": f"{name}@example.invalid", "password": self.password}
                account["must_change_password"] = False
                self._call("POST", "/admin/users", None, account, auth=("keeper", self.password))
                wanted = {"name": "tests", "scopes": ["all"]}
                made = self._call("POST", f"/users/{name}/tokens", None, wanted, auth=(name, self.password))
                self._tokens[name] = made["sha1"]
            return self._tokens[name]

    def api(self, method, path, user="alice", status=None, **json):
        """`path` is below /api/v1. With no `status`, any success will do."""
        return self._call(method, path, status, json or None, headers={"authorization": f"token {self.user(user)}"})

    def request(self, method, path, user="alice", **json):
        headers = {"authorization": f"token {self.user(user)}"}
        return self._client.request(method, f"{self.url}/api/v1{path}", json=json, headers=headers)

    def run_task(self, name):
        """One of its own periodic tasks, which never start by themselves here."""
        self._call("POST", f"/admin/cron/{name}", None, None, auth=("keeper", self.password))

    def new_repository(self, name):
        """It is private, so that fetching needs credentials. Other users must be made collaborators."""
        return self.api("POST", "/user/repos", name=name, default_branch="main", private=True)["clone_url"]

    def push_url(self, user, owner, name):
        return f"{self.url}/{owner}/{name}.git".replace("://", f"://{user}:{self.user(user)}@")

    def _call(self, method, path, status, json, **credentials):
        response = self._client.request(method, f"{self.url}/api/v1{path}", json=json, **credentials)
        is_expected = response.status_code == status if status else response.is_success
        assert is_expected, f"{method} {path}: {response.status_code} {response.text}"
        return response.json() if response.content else None


@contextmanager
def gitea(folder, more_settings=""):
    folder.mkdir(parents=True, exist_ok=True)
    port, settings = free_port(), folder / "app.ini"
    settings.write_text(SETTINGS.format(folder=folder, port=port) + more_settings)
    command = [program("gitea"), "--work-path", folder, "--config", settings]
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "USER": "git"}
    with loopback_client() as client:
        server = Gitea(port, client)
        keeper = ["--username", "keeper", "--password", server.password, "--email", "keeper@example.invalid"]
        for arguments in (["migrate"], ["admin", "user", "create", *keeper, "--admin", "--must-change-password=false"]):
            done = subprocess.run([*command, *arguments], env=env, cwd=folder, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
        with running([*command, "web"], env, folder / "log", lambda: answers(f"{server.url}/api/healthz")):
            yield server
