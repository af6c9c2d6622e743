"""keyrun installed outside the checkout, and used by an ordinary user."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from keyrun.toolchains import lock
from tests.support.prepare import CACHE, CHECKOUT, LOCK, WHEELS
from tests.support.repo import Repo, clean_env

ORDINARY_ID = 65532


def pip(python, *args):
    argv = [sys.executable, "-m", "pip", "--quiet", "--python", python, *args, "--no-index", "--find-links", WHEELS]
    subprocess.run(argv, check=True)


@pytest.fixture
def source(repo):
    """A git repository of the package as it stands."""
    shutil.copytree(CHECKOUT / "src", repo.path / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, repo.path)
    repo.commit()
    return repo.path


def install(python, folder, source, way):
    subprocess.run([python, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    target = f"git+{source.as_uri()}"
    if way == "wheel":
        pip(sys.executable, "wheel", "--no-deps", "--wheel-dir", folder, source)
        (target,) = folder.glob("keyrun-*.whl")
    pip(folder / "venv/bin/python", "install", "--no-compile", target)  # Python compiles the few that it imports
    shutil.rmtree(source)
    example = Repo.create(folder / "example", clean_env(folder))
    shutil.copytree(CHECKOUT / "examples/wordcount", example.path, dirs_exist_ok=True)
    example.command = [folder / "venv/bin/keyrun"]
    return example


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_keyrun_runs_the_example(tmp_path, source, way):
    example = install(sys.executable, tmp_path, source, way)
    assert example.run().ran == {"words", "report", "report-test", "no-tabs"}
    assert example.log("report-test") == "most frequent: the (5)\n"
    text = (example.path / "texts/tide.txt").read_text()
    assert example.write({"texts/tide.txt": text + "# more\n"}).run().ran == {"words", "no-tabs"}


@pytest.fixture
def public_folder():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def test_an_ordinary_user_gets_the_same_keys_outputs_and_limits(public_folder, source, unavailable):
    """Under root this takes the other path through the launcher, and has no cgroups."""
    drop = ["setpriv", f"--reuid={ORDINARY_ID}", f"--regid={ORDINARY_ID}", "--clear-groups"] * (os.geteuid() == 0)
    same_version = f"import sys, venv; assert sys.version_info[:2] == {sys.version_info[:2]}"
    usable = (
        python
        for python in (os.path.realpath(sys.executable), "/usr/bin/python3")
        if subprocess.run([*drop, "env", python, "-c", same_version], capture_output=True).returncode == 0
    )
    python = next(usable, None) or unavailable("an ordinary user can run no Python of this version")
    example = install(python, public_folder, source, "wheel")
    more = """
        task(name = "many", run = "mkdir -p d/x; seq 600 | split -l1 -a3 - d/; chmod 0 d/x d/aaa", outputs = ["d"])
        task(name = "layered", run = "cat d/aaa > out; rm -r d; mkdir locked; chmod 0 locked", deps = ["many"],
             outputs = ["out"])
    """
    example.write({".keyrun/more.star": "\n".join(line.strip() for line in more.splitlines())})
    expected = example.using(KEYRUN_HOME=source.with_name("first-home")).run()
    if drop:
        example.env["XDG_CACHE_HOME"] = str(public_folder / "cache")
        copy_builtin_packages(public_folder / "cache/keyrun/conda/packages")
        subprocess.run(["chown", "-R", f"{ORDINARY_ID}:{ORDINARY_ID}", public_folder], check=True)
        example.command = [*drop, *example.command]
        example.env["PATH"] = os.defpath
    report = example.run()
    assert (report.each("key"), report.each("outputs")) == (expected.each("key"), expected.each("outputs"))
    assert os.listdir(example.home / "sessions") == []
    hog = "task(name='hog', run='head -c 300M /dev/zero | tail | sleep 999', memory='64MiB')"
    assert example.write({".keyrun/more.star": hog}).run("hog", status=1).task("hog")["failure_kind"] == "OUT_OF_MEMORY"


def copy_builtin_packages(folder):
    folder.mkdir(parents=True)
    platform, pins, *_ = lock.parse(LOCK.read_bytes())
    names = {"-".join(package.name_version_build) for package in pins[platform, lock.ROOT]}
    for entry in (CACHE / "keyrun/conda/packages").iterdir():
        if entry.name.startswith((*names, "bubblewrap-", "libcap-")):
            subprocess.run(["cp", "-a", entry, folder], check=True)
