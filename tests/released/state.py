"""A laptop's and a server's state, as a release wrote it. `python -m tests.released.state` adds this version's."""

import json
import lzma
import shutil
import signal
import sqlite3
import sys
import tarfile
import tempfile
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from tests.support.repo import Repo, clean_env
from tests.support.site import Project, Site

STATES, BACKUPS = Path(__file__).with_name("states"), Path(__file__).with_name("backups")
SECRET, ENTRY = "made up for this test", b"a cache entry"
SETTINGS = {"keep": {"logs_days": 36_500, "outputs_days": 36_500}, "audit_sample": 0}
"""A stored server's daily chores are long overdue when it starts."""

_ANYWHERE = "/FOLDER"
_LEFT_OUT = {"sessions", "claims", "memos", "layers", "log", "url", "config-path", "keyrun.toml", "FETCH_HEAD", "hooks"}
_REPORT = """<testsuite><testcase classname="sums" name="adds"/>
<testcase classname="sums" name="carries"><failure message="got 3, want 4"/></testcase></testsuite>"""
_FILES = {"words.txt": "pear\napple\n", "report.xml": _REPORT}
_DEFINITIONS = f"""
    sort = task(
        name = "sort", inputs = ["words.txt"], outputs = ["out"],
        run = "mkdir out; sort words.txt | tee out/sorted.txt; chmod +x out/sorted.txt; ln -s sorted.txt out/link",
    )
    task(name = "count", deps = [sort], run = "wc -l < out/sorted.txt")
    task(
        name = "sums", kind = "test", inputs = ["report.xml"], reports = ["junit.xml"],
        run = "cp report.xml junit.xml; echo 'got 3, want 4'; exit 1",
    )
    task(name = "deploy", level = "open", secrets = ["KEY"], run = 'test "$KEY" = "{SECRET}"')
    check("merged", tasks = ["count", "deploy"], post_merge = True)
    check("pr", tasks = ["count", "sums"], required_on = ["main"])
"""


def unpack(archive, folder):
    """Returns what the commands printed then, and the tokens."""
    with tarfile.open(archive) as opened:
        opened.extractall(folder, **({"filter": "tar"} if hasattr(tarfile, "tar_filter") else {}))
    _move(folder, _ANYWHERE, str(folder))
    return json.loads((folder / "then.json").read_text().replace(_ANYWHERE, str(folder)))


def restore(backup, site):
    """In place of the unpacked server's records and blobs."""
    home, key = site.servers[0].home, site.folder / "master.key"
    (home / "server/master.key").rename(key)
    shutil.rmtree(home / "server")
    site.on_server("restore", backup, "--master-key", key)
    _move(home, _ANYWHERE, str(site.folder))


def laptop_in(folder):
    return Repo(folder / "app", clean_env(folder))


def client_of(site, token):
    project = Project(site.folder / "app", clean_env(site.folder / "elsewhere"))
    project.site, project.name = site, "app"
    project.env |= {"KEYRUN_SERVER": site.url, "KEYRUN_TOKEN": token, "KEYRUN_REPO": "app"}
    return project


def _write(folder):
    laptop = Repo.create(folder / "app", clean_env(folder), "--template=").define(_DEFINITIONS, _FILES)
    laptop.json("lock")
    laptop.commit()
    laptop.run("count")
    laptop.write({"words.txt": "pear\napple\nfig\n"}).run("pr", status=1)  # uncommitted, so the store keeps the input
    questions = [["runs", "list"], ["runs", "show"], ["failures"], ["tests", "list"], ["explain", "sort"]]
    then = {"laptop": [[args, laptop.json(*args)] for args in questions]}
    laptop.git("checkout", "words.txt")

    with Site(folder, **SETTINGS) as site:
        project = client_of(site, site.owner).watch()
        project.verdict(check="merged")
        project.keyrun("secret", "set", "KEY", "--task", "deploy", stdin=SECRET.encode())
        project.json("budget", "set", "project", "app", "5", "--per", "total")
        passed = project.verdict(project.push("main"), check="merged")["run"]
        project.until_verified(project.head)
        failed = project.verdict(project.push("topic", {"words.txt": "plum\n"}), check="pr")["run"]
        project.git("checkout", "-q", "main")
        revoked = project.json("token", "create", "--role", "admin")
        project.json("token", "revoke", revoked["id"])
        tokens = {"owner": site.owner, "viewer": site.token("viewer"), "revoked": revoked["token"]}
        tokens["cache"] = project.json("cache", "token", "--repo", "app", "--class", "protected")["token"]
        headers = {"Authorization": f"Bearer {tokens['cache']}"}
        site.http.put(f"{site.url}/cache/webdav/entry", content=ENTRY, headers=headers).raise_for_status()
        questions = [["runs", "list"], ["secret", "list"], ["budget", "show"], ["audit-log"], ["provenance", "key"]]
        questions += [["runs", "show", run, "--remote"] for run in (passed, failed)]
        questions += [["failures", "--run", failed, "--remote"], ["explain", "sort", "--run", passed, "--remote"]]
        then |= {"server": [[args, project.json(*args)] for args in questions], "tokens": tokens, "passed": passed}
        assert site.servers[0].stop(signal.SIGTERM) == 0
    (folder / "then.json").write_text(json.dumps(then).replace(str(folder), _ANYWHERE))
    shutil.rmtree(folder / "elsewhere", ignore_errors=True)
    laptop.git("remote", "remove", "origin")
    _move(folder, str(folder), _ANYWHERE)


def _move(folder, old, new):
    """Records name a checkout and a remote by their paths."""
    for path in folder.rglob("*.db"):
        with closing(sqlite3.connect(path, isolation_level=None)) as db:
            columns = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table'"
            for table, column in db.execute(columns).fetchall():
                where = f"typeof([{column}]) = 'text' AND instr([{column}], :old)"
                change = f"UPDATE [{table}] SET [{column}] = replace([{column}], :old, :new) WHERE {where}"
                db.execute(change, {"old": old, "new": new})
            db.execute("VACUUM")


def _pack(folder, archive):
    def kept(member):
        if Path(member.name).name in _LEFT_OUT:
            return None
        assert not member.isfile() or bytes(folder) not in (folder / member.name).read_bytes(), member.name
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return member

    with tarfile.open(archive, "w:xz") as packed:
        for path in sorted(folder.iterdir()):
            packed.add(path, path.name, filter=kept)


def main():
    if (archive := STATES / f"{version('keyrun')}.tar.xz").exists():
        sys.exit(f"{archive.name} is what that version wrote, and stays. Raise the version in pyproject.toml first.")
    with tempfile.TemporaryDirectory() as name:
        _write(folder := Path(name).resolve())
        _pack(folder, archive)
        Site(folder).on_server("backup", backup := folder / "backup.tar")
        (BACKUPS / archive.name).write_bytes(lzma.compress(backup.read_bytes()))


if __name__ == "__main__":
    main()
