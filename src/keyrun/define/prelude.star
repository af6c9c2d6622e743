# The names that every definitions file starts with. Types are checked here, values in fields.py.

Task = record(name = str)
Toolchain = record(toolchain = str)
Host = record(host = list[str])
Root = record(image = str)
Service = record(run = str | list[str], ready = None | str | list[str], timeout = str)
Literal = record(literal = str)
TextFile = record(path = str, text = str)
Stamp = record(stamp = str)
Files = record(files = str)
Selector = record(pattern = str, tests_only = bool, if_affected = bool)

def task(
        name: str,
        *,
        run: str | list[str],
        inputs: list[str | Literal | TextFile | Files] = [],
        outputs: list[str] = [],
        deps: list[str | Task] = [],
        workdir: str = ".",
        env: dict[str, str | Stamp] = {},
        toolchains: list[Toolchain | Host] = [],
        root: None | Root = None,
        services: list[Service] = [],
        git: bool = False,
        level: str = "sealed",
        kind: str = "build",
        reports: list[str] = [],
        retries: int = 0,
        timeout: str = "30m",
        cpus: int = 1,
        memory: str = "4GiB",
        platform: None | str = None,
        hosts: list[str] = [],
        caches: list[str] = [],
        emits: None | str = None,
        after: list[str | Task] = [],
        shared: bool = False,
        machine_exit_codes: list[int] = [],
        gpus: int = 0,
        secrets: list[str] = [],
        shards: None | int | str = None,
        sharded_run: None | bool | str | list[str] = None,
        kvm: bool = False) -> Task:
    return Task(name = _task(call_stack(), [
        name, run, inputs, outputs, deps, workdir, env, toolchains, root, services, git, level, kind,
        reports, retries, timeout, cpus, memory, platform, hosts, caches, emits, after, shared, machine_exit_codes,
        gpus, secrets, shards, sharded_run, kvm,
    ]))

def override(
        pattern: str | Task,
        *,
        extra_inputs: list[str | Literal | TextFile] = [],
        extra_deps: list[str | Task] = [],
        extra_toolchains: list[Toolchain | Host] = [],
        skip: None | bool = None,
        **fields) -> None:
    _rehearse()  # so that task() checks the fields' names and types, and declares nothing
    task("", **({"run": ""} | fields))
    extras = {"inputs": extra_inputs, "deps": extra_deps, "toolchains": extra_toolchains}
    _override(call_stack(), [pattern if type(pattern) == "string" else pattern.name, fields, extras, skip])

def discover(*, only: list[str] = [], exclude: list[str] = []) -> None:
    _discover(call_stack(), [only, exclude])

def check(
        name: str,
        *,
        tasks: list[str | Task | Selector],
        required_on: list[str] = [],
        post_merge: bool = False) -> None:
    _check(call_stack(), [name, _selectors(tasks, False), required_on, post_merge])

def deliver(
        name: str,
        *,
        artifacts: list[str | Task] | dict[str, str | Task],
        environment: str,
        on: str = "verified") -> None:
    pairs = artifacts.items() if type(artifacts) == "dict" else [(None, each) for each in artifacts]
    _deliver(call_stack(), [name, [[given, getattr(each, "name", each)] for given, each in pairs], environment, on])

def toolchain(spec: str) -> Toolchain:
    return Toolchain(toolchain = spec)

def host(*, paths: list[str] = []) -> Host:
    return Host(host = paths)

def oci_root(image: str) -> Root:
    return Root(image = image)

def service(*, run: str | list[str], ready: None | str | list[str] = None, timeout: str = "60s") -> Service:
    return Service(run = run, ready = ready, timeout = timeout)

def literal(path: str) -> Literal:
    return Literal(literal = path)

def text_file(path: str, text: str) -> TextFile:
    return TextFile(path = path, text = text)

def stamp(what: str = "version") -> Stamp:
    return Stamp(stamp = what)

def glob(patterns: str | list[str | Literal], *, exclude: list[str] = []) -> list[str]:
    listed = [patterns] if type(patterns) == "string" else patterns
    return _glob(listed + ["!" + pattern for pattern in exclude])

def read_file(path: str) -> str:
    return _read_file(path)

# Selectors are lists, so that `tests() + [lint]` works.

def tasks(pattern: str = "*") -> list[Selector]:
    return [Selector(pattern = pattern, tests_only = False, if_affected = False)]

def tests(pattern: str = "*") -> list[Selector]:
    return [Selector(pattern = pattern, tests_only = True, if_affected = False)]

def affected(tasks: list[str | Task | Selector]) -> list[Selector]:
    return _selectors(tasks, True)

def _selectors(members, if_affected):
    return [
        Selector(
            pattern = member if type(member) == "string" else getattr(member, "name", None) or member.pattern,
            tests_only = getattr(member, "tests_only", False),
            if_affected = if_affected or getattr(member, "if_affected", False),
        )
        for member in members
    ]
