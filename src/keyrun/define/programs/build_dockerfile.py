"""Builds a Dockerfile with buildah, in a sandbox that has one user ID and no privileges.

buildah runs as root of a nested user namespace. No other ID exists there, so a seccomp filter answers "done"
to the calls that change owners and users. Package managers then work, and every new file belongs to root.
"""

import ctypes
import json
import os
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path
from typing import Any

WORKSPACE = Path("/workspace")
WORK = WORKSPACE / ".keyrun/buildah"
"""On disk, where /tmp would count as memory."""

# By processor: its number for seccomp, and the numbers of *chown*, set*uid, set*gid and setgroups.
_PRETENDED = {
    "x86_64": (0xC000003E, (92, 93, 94, 260, 105, 106, 113, 114, 116, 117, 119, 122, 123)),
    "aarch64": (0xC00000B7, (54, 55, 143, 144, 145, 146, 147, 149, 151, 152, 159)),
}
_CLONE_NEWUSER, _CLONE_NEWNS = 0x10000000, 0x20000
_READ_ONLY, _NO_SUID, _NO_DEVICES, _REMOUNT, _BIND, _MOVE, _RECURSIVE = 1, 2, 4, 0x20, 0x1000, 0x2000, 0x4000
_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 22, 2
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _SUCCEED = 0x7FFF0000, 0x50000

_SHOWN = "/run/keyrun"
"""Where RUN steps find keyrun's files."""
_PLACEHOLDER = "\nARG KEYRUN_VARIABLES\n"
_TAKES_FILES = re.compile(r"\s*(?:(?:ADD|COPY)\s(?!.*--from=)|RUN\s.*--mount=(?!\S*(?:type=(?!bind)|from=)))", re.I)
_FOR_CLIENTS = ("proxy", "registry", "index_url", "timeout", "npm_config", "yarn_")


def refused(what: str) -> None:
    print(f"keyrun: buildah needs a nested user namespace, and this host refused {what}", file=sys.stderr)
    sys.exit(os.EX_TEMPFAIL)


def system_call(name: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        reason = os.strerror(ctypes.get_errno())
        refused(f"{name}(): {reason}")


def mount(source: str, target: str, flags: int, kind: bytes | None = None) -> None:
    system_call("mount", source.encode(), target.encode(), kind, ctypes.c_ulong(flags), None)


def become_root() -> None:
    user, group = os.getuid(), os.getgid()
    system_call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
    for name, text in (("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1")):
        try:
            Path("/proc/self", name).write_text(text)
        except OSError as error:
            refused(f"its {name}: {error.strerror}")


def arrange_root() -> None:
    """The sandbox's own files, with the /run, /sys and read-only /dev that buildah expects of a host."""
    root = "/dev/shm"
    mount("tmpfs", root, 0, b"tmpfs")
    for entry in Path("/").iterdir():
        if entry.is_symlink():
            os.symlink(entry.readlink(), f"{root}{entry}")
        elif entry.is_dir():
            os.mkdir(f"{root}{entry}")
            mount(str(entry), f"{root}{entry}", _BIND | _RECURSIVE)
    for folder in ("run", "sys"):
        os.makedirs(f"{root}/{folder}", exist_ok=True)
    mount("tmpfs", f"{root}/dev/shm", 0, b"tmpfs")
    mount("", f"{root}/dev", _REMOUNT | _BIND | _READ_ONLY | _NO_SUID | _NO_DEVICES)
    os.chdir(root)
    mount(root, "/", _MOVE)
    os.chroot(".")


def pretend_to_change_users() -> None:
    processor, calls = _PRETENDED[os.uname().machine]
    steps = [(_LOAD, 0, 0, 4), (_JUMP_IF_EQUAL, 0, len(calls) + 1, processor), (_LOAD, 0, 0, 0)]
    steps += [(_JUMP_IF_EQUAL, len(calls) - place, 0, call) for place, call in enumerate(calls)]
    steps += [(_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _SUCCEED)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    system_call("prctl", _PR_SET_SECCOMP, ctypes.c_ulong(_SECCOMP_MODE_FILTER), program, None, None)


def variables_for_steps() -> dict[str, str]:
    """They are given as build arguments, which the image does not keep."""
    (WORK / "shown").mkdir()
    apt = 'APT::Sandbox::User "root";\n'  # or apt checks that it has really changed user
    variables = {"APT_CONFIG": f"{_SHOWN}/apt.conf"}
    if "HTTPS_PROXY" in os.environ and (authority := os.environ.get("SSL_CERT_FILE")):
        shutil.copyfile(authority, WORK / "shown/ca.pem")
        apt += f'Acquire::https::CaInfo "{_SHOWN}/ca.pem";\n'
        for name, value in sorted(os.environ.items()):
            if value == authority:
                variables[name] = f"{_SHOWN}/ca.pem"
            elif any(word in name.lower() for word in _FOR_CLIENTS):
                variables[name] = value
    (WORK / "shown/apt.conf").write_text(apt)
    return variables


def configure() -> None:
    settings = {
        "CONTAINERS_CONF": f'[network]\nnetwork_backend = "netavark"\nnetwork_config_dir = "{WORK}"\n'
        f'[engine]\nhelper_binaries_dir = ["{WORK}"]\nlock_type = "file"\n',
        "CONTAINERS_STORAGE_CONF": f'[storage]\ndriver = "vfs"\ngraphroot = "{WORK}/store"\nrunroot = "/run"\n',
        "CONTAINERS_REGISTRIES_CONF": "",
    }
    for name, text in settings.items():
        (WORK / name).write_text(text)
        os.environ[name] = str(WORK / name)
    # buildah insists on finding this, though a RUN step shares the task's network and never calls it.
    (WORK / "netavark").symlink_to("/bin/false")
    # Bases have been verified by the tasks that fetched them.
    (WORK / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
    (WORK / "tmp").mkdir()
    os.environ |= {"TMPDIR": str(WORK / "tmp"), "XDG_RUNTIME_DIR": "/run", "BUILDAH_ISOLATION": "chroot"}
    os.environ |= {"_CONTAINERS_USERNS_CONFIGURED": "done", "_CONTAINERS_ROOTLESS_UID": "1000"}


def buildah(command: str, *arguments: str, quiet: bool = False) -> str:
    argv = ["buildah", command, f"--signature-policy={WORK}/policy.json", *arguments]
    done = subprocess.run(argv, stdout=subprocess.PIPE if quiet else None, text=True)
    if done.returncode:
        sys.exit(1)  # a RUN step's own status could be taken for the task's, such as 127 for a missing program
    return done.stdout.strip() if quiet else ""


def check_triggers(name: str, folder: Path) -> None:
    """`ONBUILD COPY . /app` would pass with only the files that the Dockerfile's own steps take."""
    digest = json.loads((folder / "manifest.json").read_bytes()).get("config", {}).get("digest")
    config = json.loads((folder / digest.partition(":")[2]).read_bytes()) if digest else {}
    for trigger in filter(_TAKES_FILES.match, (config.get("config") or {}).get("OnBuild") or ()):
        sys.exit(f'keyrun: {name} has "ONBUILD {trigger}"; give dockerfile_image() the files that it takes as inputs')


def context_folder(path: str) -> Path:
    """Leaves keyrun's own folder out of a context that is the whole repository."""
    if path:
        (WORKSPACE / path).mkdir(parents=True, exist_ok=True)
        return WORKSPACE / path
    (WORK / "context").mkdir()
    for entry in WORKSPACE.iterdir():
        if entry.name != ".keyrun":
            shutil.move(entry, WORK / "context")
    return WORK / "context"


def build(spec: dict[str, Any]) -> None:
    WORK.mkdir(parents=True)
    become_root()
    arrange_root()
    pretend_to_change_users()
    configure()
    variables = variables_for_steps()
    text = (WORKSPACE / spec["file"]).read_text()
    (WORK / "Dockerfile").write_text(text.replace(_PLACEHOLDER, f"\nARG {' '.join(variables)}\n"))
    flags = [f"--file={WORK}/Dockerfile", f"--ignorefile={WORKSPACE}/{spec['ignore']}", "--network=host"]
    flags += [f"--volume={WORK}/shown:{_SHOWN}:ro"]
    for name, folder in spec["bases"].items():
        kind = "oci" if (WORKSPACE / folder / "index.json").exists() else "dir"
        if kind == "dir" and name in spec["parents"]:
            check_triggers(name, WORKSPACE / folder)
        image = buildah("pull", "--quiet", f"{kind}:{WORKSPACE}/{folder}", quiet=True)
        if "@" in name:  # it cannot be a tag, and FROM is matched with contexts before its arguments are put in
            spellings = {name, *(written for written, meant in spec["spellings"] if meant == name)}
            flags += [f"--build-context={written}=docker-image://{image}" for written in sorted(spellings)]
        else:
            subprocess.run(["buildah", "tag", image, name], check=True)
    flags += [f"--build-arg={name}={value}" for name, value in (variables | spec["build_args"]).items()]
    flags += [f"--target={spec['target']}"] if spec["target"] else []
    # In the OCI format, buildah would pass over SHELL and ONBUILD.
    flags += ["--format=docker", "--pull=never", "--timestamp=0", "--identity-label=false", "--tag=built"]
    buildah("build", *flags, str(context_folder(spec["context"])))
    out = WORKSPACE / spec["out"]
    out.parent.mkdir(parents=True, exist_ok=True)
    buildah("push", "--quiet", "--format=oci", "built", f"oci:{out}")
    digest = json.loads((out / "index.json").read_bytes())["manifests"][0]["digest"]
    (out / "digest").write_text(f"{digest}\n")
    if spec["sets_owners"]:
        print("keyrun: the Dockerfile gives files to other users, but in this image every new file is root's")
    print(digest)


if __name__ == "__main__":
    build(json.loads(sys.argv[1]))
