load("@keyrun//common", "OUT", "handle", "join", "label", "lines", "place", "quote", "rule_task", "with_toolchains", "words")
load("@keyrun//python_programs", "KEEP_GENERATED", "LIST_REQUIREMENTS", "SETTLE")
load("@keyrun//shard_programs", "PYTHON_MODULE")

PythonEnvironment = record(name = str, request = list, deps = list[Task], path = list[str], place = dict, builds = bool)

# Every environment is at one path, so that its parts merge and equal ones have one key. Linters skip this name.
_VENV = OUT + "/.venv"
_BACKEND = OUT + "/python-backend"
_GENERATED = _VENV + "/generated"
_COMPUTED = OUT + "/python-requirements"
_FILES = ".keyrun/python"

_UV = {
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONHASHSEED": "0",
    "LDFLAGS": "-Wl,--strip-debug",  # debugging data names temporary folders
    "SOURCE_DATE_EPOCH": "946684800",
    "UV_CACHE_DIR": "/workspace/.keyrun/uv-cache",  # /tmp would count as memory
    "UV_NO_PROGRESS": "1",
    "UV_PYTHON_DOWNLOADS": "never",
}

# There is no history to take a version from. A high one passes other packages' checks for a minimum.
_VERSION = {
    name: "9999.0.0"
    for name in (
        "PBR_VERSION",
        "PDM_BUILD_SCM_VERSION",
        "POETRY_DYNAMIC_VERSIONING_BYPASS",
        "SETUPTOOLS_SCM_PRETEND_VERSION",
        "UV_DYNAMIC_VERSIONING_BYPASS",
    )
}

# The build runs with the environment's own Python, which the project's scripts must name.
_LEND_BACKEND = lines(
    'site=$(cd "$VIRTUAL_ENV" && find lib -name site-packages) && lent="$VIRTUAL_ENV/$site/backend.pth"',
    'echo "import site; site.addsitedir(\'/workspace/%s/$site\')" >"$lent"' % _BACKEND,
)

# At this verbosity pytest names each test as it ends.
_RUNNERS = {"pytest": ["-m", "pytest", "--verbosity=1"], "unittest": ["-m", "unittest"], "django": ["manage.py", "test"]}
_SHARDED = {
    "pytest": _RUNNERS["pytest"] + ["-p", "keyrun_shard"],
    "unittest": ["-m", "keyrun_shard"],
    "django": _RUNNERS["django"] + ["--testrunner=keyrun_shard.Django"],
}

def python_environment(
        name: str,
        *,
        groups: None | list[str] = None,
        extras: None | list[str] = None,
        requirements: None | list[str] = None,
        packages: list[str] = [],
        **fields) -> PythonEnvironment:
    folder = inspect("python.rules.project_of", fields.pop("workdir", "."))
    if groups == None and extras == None and requirements == None:
        request = [folder, None, packages, inspect("python.rules.runner", folder)["name"] == "pytest"]
    else:
        request = [folder, [groups or [], extras or [], requirements or []], packages, False]
    return _environment(name, request, fields)

def python_test(
        name: str,
        *,
        environment: None | PythonEnvironment = None,
        runner: None | str = None,
        args: None | list[str] = None,
        packages: list[str] = [],
        sources: None | list[str | Literal] = None,
        **fields) -> Task:
    folder = environment.request[0] if environment else inspect("python.rules.project_of", fields.get("workdir", "."))
    usual = inspect("python.rules.runner", folder)
    runner = runner or usual["name"]
    if runner not in _RUNNERS:
        fail('runner must be "pytest", "unittest" or "django", not "%s"' % runner)
    is_usual = runner == usual["name"] and fields.get("workdir", folder) in (folder, folder or ".")
    given = args or []
    if args == None:
        args = usual["arguments"] if is_usual else []
    environment = _given_or_usual(environment, [folder, None, packages, runner == "pytest"], fields)
    reports = [OUT + "/junit.xml"] if runner == "pytest" else []
    args = ["--junitxml=/workspace/" + path for path in reports] + args
    inputs = [handle(inspect("python.rules.test_inputs", environment.request, given))] if sources == None else sources
    move = "cd " + quote(usual["start"]) if is_usual and usual["start"] != "." else ""
    run = lines(move, words(["python"] + _RUNNERS[runner] + args))
    has_own_runner = any([word.startswith("--testrunner") for word in args])
    sharded = not has_own_runner and lines(move, PYTHON_MODULE, words(["python"] + _SHARDED[runner] + args))
    return _task_in(environment, name, fields, run, sharded, inputs = inputs, kind = "test", reports = reports)

def python_run(
        name: str,
        *,
        run: str | list[str],
        environment: None | PythonEnvironment = None,
        packages: list[str] = [],
        sources: None | list[str | Literal] = None,
        **fields) -> Task:
    folder = environment.request[0] if environment else inspect("python.rules.project_of", fields.get("workdir", "."))
    with_pytest = inspect("python.rules.runner", folder)["name"] == "pytest"
    environment = _given_or_usual(environment, [folder, None, packages, with_pytest], fields)
    inputs = [handle(inspect("python.rules.command_inputs", environment.request))] if sources == None else sources
    return _task_in(environment, name, fields, run if type(run) == "string" else words(run), inputs = inputs)

def _given_or_usual(environment, request, fields):
    if environment and request[2]:
        fail("packages cannot add to an environment; give them to python_environment()")
    return environment or _environment(label("venv", request[0]), request, place(fields) | {"shared": True})

def _task_in(environment, name, fields, command, sharded = None, **own):
    toolchains = environment.place["toolchains"]
    fields = fields | {"toolchains": [each for each in fields.get("toolchains", []) if each not in toolchains]}
    env = {"VIRTUAL_ENV": "/workspace/" + _VENV}
    if environment.path:
        env["PYTHONPATH"] = ":".join([("/workspace/" + folder).rstrip("/") for folder in environment.path])

    # Only the base root's own PATH is known here. As a variable, it also serves override(run = …) and `keyrun repro`.
    is_usual = "root" not in environment.place and all([hasattr(each, "toolchain") for each in toolchains])
    if is_usual:
        env["PATH"] = "/workspace/" + _VENV + "/bin:/opt/toolchain/bin:/usr/bin:/bin"
    start = lines(
        "" if is_usual else 'export PATH="$VIRTUAL_ENV/bin:$PATH"',
        "cp -a /workspace/%s/. /workspace" % _GENERATED if environment.builds else "",
    )
    own |= {"run": lines(start, command), "sharded_run": sharded and lines(start, sharded)}
    workdir = environment.request[0] or "."
    return rule_task(name, fields, env = env, deps = environment.deps, workdir = workdir, **(environment.place | own))

def _environment(name, request, fields):
    if "toolchains" not in fields:
        fields = with_toolchains(fields, inspect("python.rules.toolchains", request))
    specs = [getattr(each, "toolchain", "") for each in fields["toolchains"]]
    if all(specs) and "root" not in fields:
        names = [spec.partition("@")[0] for spec in specs]
        usual = [] if "python" in names and "uv" in names else inspect("python.rules.toolchains", request)[:2]
        specs += [spec for spec in usual if spec.partition("@")[0] not in names]
        fields = fields | {"toolchains": [toolchain(spec) for spec in specs]}
    found = inspect("python.rules.environment", request, ([spec for spec in specs if spec.startswith("python@")] + [""])[0])
    builds = {folder: _editable(folder, place(fields)) for folder in found["builds"]}
    install = found["install"]
    for text in install["notes"]:
        note(text)

    computed = [_requirements(folder, extras, builds[folder], place(fields)) for folder, extras in install["computed"] if folder in builds]
    commands = [words(command) for command in install["commands"]]
    if computed:
        commands[-1] = "find /workspace/%s -type f | sort | xargs -d '\\n' cat >>requirements.txt\n%s" % (_COMPUTED, commands[-1])
    packages = rule_task(name, fields, deps = computed, **_install(_VENV, commands, handle(install["inputs"])))
    return PythonEnvironment(
        name = packages.name,
        request = request,
        deps = [packages] + builds.values(),
        path = found["path"],
        place = place(fields),
        builds = bool(builds),
    )

def _install(venv, commands, inputs):
    return dict(
        run = lines(*([_create(venv)] + commands + [_settle(venv)])),
        level = "declared",
        inputs = [inputs, text_file(_FILES + "/settle.py", SETTLE)],
        outputs = [venv],
        workdir = _FILES,
        env = _UV | {"VIRTUAL_ENV": "/workspace/" + venv, "UV_PROJECT_ENVIRONMENT": "/workspace/" + venv},
    )

def _create(venv):
    return 'uv venv --quiet --no-project --no-config --python "$(command -v python3)" /workspace/' + venv

def _settle(venv):
    return "/workspace/%s/bin/python -S /workspace/%s/settle.py /workspace/%s" % (venv, _FILES, venv)

def _editable(folder, place):
    """A part of the environment that holds one project, and what its backend wrote into the sources."""
    build = inspect("python.rules.build", folder)
    is_sealed = build["requires"] != None
    deps = []
    if is_sealed:
        requirements = text_file(_FILES + "/requirements.txt", build["requires"])
        install = _install(_BACKEND, ["uv pip install -r requirements.txt"], requirements)
        deps.append(task(label("backend", build["backend"]), shared = True, **(install | place)))
    command = ["uv", "pip", "install", "--no-deps", "--no-sources", "--no-config"]
    command += ["--offline", "--no-build-isolation"] if is_sealed else []
    command += ["--editable"] if build["is_editable"] else []
    return task(
        label("editable", folder),
        run = lines(
            _create(_VENV),
            _LEND_BACKEND if is_sealed else "",
            'PATH="/workspace/%s/bin:$PATH" %s .' % (_BACKEND, words(command)),
            'rm "$lent"' if is_sealed else "",
            _settle(_VENV),
            "python3 -S /workspace/%s/keep_generated.py /workspace/%s" % (_FILES, _GENERATED),
        ),
        level = "sealed" if is_sealed else "declared",
        inputs = [
            handle(build["inputs"]),
            text_file(_FILES + "/settle.py", SETTLE),
            text_file(_FILES + "/keep_generated.py", KEEP_GENERATED),
        ],
        outputs = [_VENV],
        deps = deps,
        workdir = folder or ".",
        env = _UV | _VERSION | {"VIRTUAL_ENV": "/workspace/" + _VENV},
        shared = True,
        **place
    )

def _requirements(folder, extras, build, place):
    """Stands between a build and the install, so that an edit which changes no requirement installs nothing."""
    path = _COMPUTED + "/" + join(folder, "listed")
    return task(
        label("requirements", folder),
        run = "mkdir -p %s && %s >%s" % (
            quote(path.rpartition("/")[0]),
            words(["python3", _FILES + "/list_requirements.py", _VENV] + extras),
            quote(path),
        ),
        inputs = [text_file(_FILES + "/list_requirements.py", LIST_REQUIREMENTS)],
        outputs = [path],
        deps = [build],
        shared = True,
        **place
    )
