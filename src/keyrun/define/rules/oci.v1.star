load("@keyrun//common", "OUT", "handle", "lines", "rule_task", "words")

_PYTHON = "python@3.13"

# The exit status by which our own programs blame the machine.
_MACHINE = 75

# How skopeo says that a registry is out of reach. An open task has no proxy to see that.
_OUTAGE = "dial tcp|i/o timeout|handshake timeout|connection reset|(:|unexpected) EOF|toomanyrequests|too many requests|status(:| code[a-z ]*) (429|5[0-9][0-9])"

def oci_image(
        name: str,
        *,
        files: dict[str, str] = {},
        base: None | str | Task = None,
        owner: str = "0:0",
        entrypoint: None | list[str] = None,
        cmd: None | list[str] = None,
        env: dict[str, str] = {},
        labels: dict[str, str] = {},
        user: None | str = None,
        workdir: None | str = None,
        ports: list[int | str] = [],
        hosts: list[str] = [],
        **fields) -> Task:
    for path in list(files) + ([workdir] if workdir != None else []):
        if not path.startswith("/") or ".." in path.split("/"):
            fail('"%s" is no absolute path in the image; write files = {"/IN/IMAGE": "IN/REPOSITORY"}' % path)
    ids = owner.split(":")
    if len(ids) != 2 or not all([number.isdigit() for number in ids]):
        fail('owner cannot be "%s"; write two numbers, such as "1000:1000"' % owner)
    deps, folder = [], None
    if type(base) == "string":
        found = inspect("oci.base", base)
        if not found["is_pinned"]:
            fail('base "%s" is neither a task nor "REF@sha256:…"; `skopeo inspect docker://REF` gives the digest' % base)
        pull, folder = _pull(found, "declared", hosts, fields)
        deps = [pull]
    elif base:
        deps, folder = [base], image_folder(base)
    spec = {
        "out": image_folder(name),
        "base": folder,
        "files": files.items(),
        "owner": [int(number) for number in ids],
        "entrypoint": entrypoint,
        "cmd": cmd,
        "env": env,
        "labels": labels,
        "user": user,
        "workdir": workdir,
        "ports": [_port(port) for port in ports],
    }

    # With no dependency to supply it, a source that is missing is a mistake in the definitions.
    inputs = [] if fields.get("deps") else [literal(path) for path in files.values() if path.strip("./")]
    inputs.append(handle(inspect("oci.sources", files.values())))
    return _image_task(name, "assemble_image.py", spec, inputs, fields, deps = deps, toolchains = [toolchain(_PYTHON)])

def dockerfile_image(
        name: str,
        *,
        file: str = "Dockerfile",
        context: None | str = None,
        target: str = "",
        build_args: dict[str, str] = {},
        bases: dict[str, Task] = {},
        hosts: list[str] = [],
        level: None | str = None,
        **fields) -> Task:
    found = inspect("docker.rules.build", file, context, target, sorted(build_args.items()))
    if found["mistake"]:
        fail("%s cannot be built: %s" % (file, found["mistake"]))
    fetched = [base for base in found["bases"] if base["written"] not in bases]
    if level == None and hosts:
        level = "declared" if found["steps_fetch"] else "sealed"
    elif level == None:
        # A sealed task would bring the open ones that it needs into every bare `keyrun run`.
        level = "open" if found["steps_fetch"] or not all([base["is_self_hosted"] for base in fetched]) else "sealed"
    images = {written: (task, image_folder(task)) for written, task in bases.items()}
    for base in fetched:
        images[base["written"]] = _pull(base, "open" if level == "open" else "declared", hosts, fields)
    spec = {
        "out": image_folder(name),
        "file": found["own_folder"] + "/Dockerfile",
        "ignore": found["own_folder"] + "/ignore",
        "context": found["context"],
        "target": target,
        "build_args": build_args,
        "bases": {written: folder for written, (_, folder) in images.items()},
        "spellings": found["spellings"],
        "parents": [] if fields.get("inputs") else found["parents"],
        "sets_owners": found["sets_owners"],
    }
    return _image_task(
        name,
        "build_dockerfile.py",
        spec,
        [handle(found["inputs"])],
        fields,
        deps = [task for task, _ in images.values()],
        toolchains = [toolchain("buildah"), toolchain(_PYTHON)],
        level = level,
        hosts = hosts if level == "declared" else [],
        machine_exit_codes = [_MACHINE],
    )

def image_folder(image: str | Task) -> str:
    """Where an image task writes its OCI layout."""
    return OUT + "/images/" + _plain(image if type(image) == "string" else image.name)

def _image_task(name, program, spec, inputs, fields, **own):
    return rule_task(
        name,
        fields,
        run = ["python", "-I", "/workspace/.keyrun/programs/" + program, json.encode(spec)],
        inputs = inputs + [handle(inspect("oci.program", program))],
        outputs = [spec["out"]],
        **own
    )

def _pull(base, level, hosts, fields):
    """Gives the task and its output. skopeo's own format keeps a Docker image's ONBUILD and SHELL."""

    # The number keeps apart names that differ only in their punctuation.
    folder = OUT + "/bases/%s-%d" % (_plain(base["written"][-200:] + " " + base["platform"]), hash(base["written"]))
    flags = ["--override-" + flag + "=" + part for flag, part in zip(["os", "arch", "variant"], base["platform"].split("/")) if part]
    flags += ["copy", "--quiet", "--remove-signatures", "--retry-times=2"] + (["--src-tls-verify=false"] if base["is_loopback"] else [])
    copy = words(["skopeo", "--insecure-policy"] + flags + ["docker://" + base["source"], "dir:" + folder])
    if level == "open":
        copy += " 2>&1 | tee /tmp/said || { if tail -n 1 /tmp/said | grep -qiE %s; then exit %d; fi; exit 1; }" % (words([_OUTAGE]), _MACHINE)
    reference, at, digest = base["written"].partition("@")
    pull = task(
        "pull:" + reference[-150:] + at + digest[:19],
        run = lines(
            "mkdir -p " + OUT + "/bases",
            # On loopback it would try TLS first, and the proxy lets no task with a failed fetch be reused.
            "unset HTTPS_PROXY https_proxy" if base["is_loopback"] else "",
            copy,
        ),
        level = level,
        hosts = [host for host in [base["host"]] + hosts if host and level == "declared"],
        outputs = [folder],
        toolchains = [toolchain("skopeo")],
        platform = fields.get("platform"),
        memory = "1GiB",
        machine_exit_codes = [_MACHINE],
        shared = True,
    )
    return pull, folder

def _plain(text):
    """One name for a folder, without the colons that skopeo would take for a tag."""
    return "".join([c if c.isalnum() or c in "._" else "-" for c in text.elems()]).strip("-.") or "image"

def _port(port):
    number, _, protocol = str(port).partition("/")
    if not number.isdigit() or int(number) not in range(1, 65536) or protocol not in ("", "tcp", "udp", "sctp"):
        fail('%r is no port; write 8080 or "53/udp"' % port)
    return number + "/" + (protocol or "tcp")
