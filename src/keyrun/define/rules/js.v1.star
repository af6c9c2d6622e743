load("@keyrun//common", "OUT", "handle", "join", "label", "lines", "place", "quote", "rule_task", "with_toolchains", "words")
load("@keyrun//shard_programs", "JS_SHARD")

_MANAGER = OUT + "/js-manager"

# keyrun has chosen the package manager and done the install, and a sealed task can ask no registry.
_ENV = {
    "npm": {"npm_config_update_notifier": "false", "npm_config_audit": "false", "npm_config_fund": "false"},
    "pnpm": {
        prefix + "_config_" + name: value
        for prefix in ("npm", "pnpm")
        for name, value in {
            "manage_package_manager_versions": "false",
            "pm_on_fail": "ignore",
            "update_notifier": "false",
            "verify_deps_before_run": "false",
        }.items()
    },
    "yarn": {"YARN_DISABLE_SELF_UPDATE_CHECK": "true"},
    "berry": {
        "YARN_ENABLE_TELEMETRY": "0",
        "YARN_INSTALL_STATE_PATH": "/tmp/yarn-install-state.gz",
        "YARN_NM_MODE": "classic",
        "YARN_NODE_LINKER": "node-modules",
    },
    "bun": {},
}

# Dependencies' install scripts run, but not to fetch browsers and programs from hosts of their own.
_NO_DOWNLOADS = {
    "CHROMEDRIVER_SKIP_DOWNLOAD": "true",
    "CYPRESS_INSTALL_BINARY": "0",
    "ELECTRON_SKIP_BINARY_DOWNLOAD": "1",
    "GECKODRIVER_SKIP_DOWNLOAD": "true",
    "HUSKY": "0",
    "MONGOMS_DISABLE_POSTINSTALL": "1",
    "PLAYWRIGHT_SKIP_BROWSER_DOWNLOAD": "1",
    "PUPPETEER_SKIP_CHROMIUM_DOWNLOAD": "true",
    "PUPPETEER_SKIP_DOWNLOAD": "true",
    "SCARF_ANALYTICS": "false",
    "SENTRYCLI_SKIP_DOWNLOAD": "1",
    "SKIP_INSTALL_SIMPLE_GIT_HOOKS": "1",
}

# With a lockfile, and with none.
_INSTALL = {
    "npm": ("npm ci", "npm install --no-package-lock"),
    "pnpm": ("pnpm install --frozen-lockfile", "pnpm install --no-frozen-lockfile"),
    "yarn": ("yarn install --frozen-lockfile --non-interactive", "yarn install --non-interactive"),
    "berry": ("yarn install --immutable", "yarn install --no-immutable"),
    "bun": ("bun install --frozen-lockfile --backend=copyfile", "bun install --backend=copyfile"),
}
_PNPM_FLAGS = " --store-dir=/tmp/pnpm-store --package-import-method=copy --reporter=append-only"
_PNPM_ENV = {
    "npm_config_allow_non_applied_patches": "true",
    "npm_config_allow_unused_patches": "true",
    "pnpm_config_allow_unused_patches": "true",
    "pnpm_config_enable_global_virtual_store": "false",
    "pnpm_config_minimum_release_age": "0",
    "pnpm_config_trust_lockfile": "true",
}

# Package managers' notes to themselves, which hold times or versions that no task needs.
_BOOKKEEPING = [".modules.yaml", ".pnpm-workspace-state*", ".pnpm/lock.yaml", ".package-lock.json", ".yarn-integrity", ".cache"]

def js_test(name: str, *, script: str = "test", only: None | str = None, args: list[str] = [], whole_lockfile: bool = False, **fields) -> Task:
    return _script_task(name, "test", script, only, args, whole_lockfile, fields)

def js_build(name: str, *, script: str = "build", args: list[str] = [], whole_lockfile: bool = False, **fields) -> Task:
    return _script_task(name, "build", script, None, args, whole_lockfile, fields)

def js_lint(name: str, *, script: str = "lint", args: list[str] = [], **fields) -> Task:
    return _script_task(name, "lint", script, None, args, True, fields)

def js_install(name: str, **fields) -> Task:
    """The node_modules of the whole workspace, for tasks of your own to depend on."""
    setup = inspect("js.rules.setup", fields.get("workdir", "."))
    fields = with_toolchains({field: value for field, value in fields.items() if field != "workdir"}, setup["toolchains"])
    return _install(name, setup, None, fields)

def js_run(name: str, *, run: str, **fields) -> Task:
    """Any command, with the whole workspace, its node_modules and its package manager at hand."""
    setup = inspect("js.rules.setup", fields.get("workdir", "."))
    fields = with_toolchains(fields, setup["toolchains"])
    install = _install(label("install-all", setup["root"]), setup, None, place(fields) | {"shared": True})
    return rule_task(
        name,
        fields,
        run = lines(_on_path(setup), run),
        inputs = [literal(setup["root"] or ".")],
        deps = [install] + _manager(setup, fields),
        env = _ENV[setup["manager"]["name"]],
    )

def _script_task(name, kind, script, only, args, whole_lockfile, fields):
    workdir = fields.get("workdir", ".")
    setup = inspect("js.rules.setup", workdir)
    found = inspect("js.rules.run", kind, workdir, script, only, args, whole_lockfile)
    fields = with_toolchains(fields, setup["toolchains"])
    manager = setup["manager"]["name"]
    first = found["install"]
    owner = label("install", first["folder"] if first["only"] == None else first["only"]) if first else label("install-all", setup["root"])
    program = "yarn" if manager == "berry" else manager
    arguments = args + found["selection"]
    folders = ["/workspace/" + path for path in found["outputs"] if "." not in path.split("/")[-1]]
    runs_bins = {"npm": "npm exec --no --", "bun": "bun run"}.get(program, program)
    start = lines(
        _on_path(setup),
        found["bins"] and "chmod -f +x %s || true" % words(["/workspace/" + path for path in found["bins"]]),
        lines(*[runs_bins + " " + generator for generator in found["generators"]]),
    )

    def call(arguments):
        return words([program, "run", script] + (["--"] if arguments and _needs_dashes(setup) else []) + arguments)

    return rule_task(
        name,
        fields,
        run = lines(start, call(arguments), folders and "mkdir -p " + words(folders)),
        sharded_run = bool(found["runner"]) and lines(start, JS_SHARD, "bash /tmp/keyrun-shard " + call(arguments + ["--shard"])),
        kind = kind,
        inputs = [handle(found["inputs"])],
        outputs = found["outputs"],
        deps = [_install(owner, setup, first, place(fields) | {"shared": True})] + _manager(setup, fields),
        env = _ENV[manager],
        toolchains = [toolchain(program) for program in found["programs"]],
        git = "git" in found["programs"],
    )

def _needs_dashes(setup):
    return setup["manager"]["name"] == "npm" or setup["manager"]["package"].split(".")[0] == "pnpm@6"

def _install(name, setup, asked, fields):
    found = inspect("js.rules.install", setup["root"], asked and asked.values())
    manager = setup["manager"]["name"]
    folders = [join(folder, "node_modules") for folder in found["folders"]]
    compilers = [toolchain(spec) for spec in ("gxx", "make", "python")] if found["compiles"] else []
    return rule_task(
        name,
        fields,
        run = lines(
            _on_path(setup),
            # node-gyp would download the headers that the toolchain already has.
            compilers and "export npm_config_nodedir=/opt/toolchain npm_package_config_node_gyp_nodedir=/opt/toolchain",
            _INSTALL[manager][0 if found["is_locked"] else 1] + (_PNPM_FLAGS if manager == "pnpm" else ""),
            lines(*[_patch(folder, command) for folder, command in found["patches"]]),
            "rm -rf " + " ".join(["node_modules/" + path for path in _BOOKKEEPING]),
            compilers and "find . -path '*/node_modules/*/build/config.gypi' -delete",
            "mkdir -p " + words(["/workspace/" + folder for folder in folders]),
        ),
        level = "declared",
        inputs = [handle(found["inputs"])],
        outputs = folders,
        workdir = setup["root"] or ".",
        deps = _manager(setup, fields),
        env = _ENV[manager] | _NO_DOWNLOADS | (_PNPM_ENV if manager == "pnpm" else {}),
        toolchains = compilers,
    )

def _patch(folder, command):
    return '(cd %s && PATH="$PWD/node_modules/.bin:$OLDPWD/node_modules/.bin:$PATH" %s)' % (quote("/workspace/" + folder), words(command))

def _on_path(setup):
    return setup["manager"]["package"] and "export PATH=/workspace/%s/bin:$PATH" % _MANAGER

def _manager(setup, fields):
    """The task that fetches the package manager, unless a toolchain holds it."""
    manager = setup["manager"]
    if not manager["package"]:
        return []
    checksum = manager["checksum"]
    return [task(
        label("package-manager", setup["root"]),
        run = lines(
            "cd /tmp && archive=$(npm pack --loglevel=error %s)" % quote(manager["package"]),
            checksum and '%ssum --check <<<"%s  $archive"' % tuple(checksum),
            'npm install --global --prefix=/workspace/%s "./$archive"' % _MANAGER,
        ),
        level = "declared",
        outputs = [_MANAGER],
        env = _ENV["npm"],
        shared = True,
        **place(fields)
    )]
