load("@keyrun//common", "JOBS", "OUT", "handle", "join", "label", "lines", "place", "rule_task", "with_toolchains", "words")
load("@keyrun//shard_programs", "PICK")

# No checkout is there to stamp, and a sealed task has nothing to download from.
_ENV = {"GOFLAGS": "-buildvcs=false", "GOPROXY": "off"}

_NEED_CGO = ("race", "msan", "asan", "race=true", "msan=true", "asan=true")

def go_test(name: str, *, packages: list[str] = ["./..."], flags: list[str] = [], **fields) -> Task:
    # Without -count, go would replay results from its cache. With -v, it names each test as it ends.
    return _go_task(name, ["test", "-count=1", "-v"], flags, packages, True, fields, kind = "test")

def go_vet(name: str, *, packages: list[str] = ["./..."], flags: list[str] = [], **fields) -> Task:
    return _go_task(name, ["vet"], flags, packages, True, fields, kind = "lint")

def go_build(name: str, *, packages: list[str] = ["./..."], flags: list[str] = [], **fields) -> Task:
    return _go_task(name, ["build", "-o", "/dev/null"], flags, packages, False, fields)

def go_binary(
        name: str,
        *,
        package: str = ".",
        out: None | str = None,
        flags: list[str] = [],
        vet: bool = False,
        **fields) -> Task:
    out = out or "bin/" + inspect("go.rules.command_name", fields.get("workdir", "."), package)
    then = words(["go", "test", "-run=^$", package] + flags) if vet else ""
    return _go_task(name, ["build", "-o", "/workspace/" + out], flags, [package], False, fields, then, outputs = [out])

def go_task(name: str, *, run: str, **fields) -> Task:
    """Any command, with the whole module and its downloads at hand."""
    setup = inspect("go.rules.setup", fields.get("workdir", "."))
    found = inspect("go.rules.packages", setup["member"] or ".", ["./..."], True, True)
    fields = with_toolchains(fields, setup["toolchains"])
    return rule_task(
        name,
        fields,
        run = run,
        inputs = [handle(found["inputs"]), literal(setup["root"] or ".")],
        caches = ["go-build"] if found["may_use_cache"] else [],
        **_with_downloads(setup, setup["has_downloads"], fields)
    )

def go_warm_cache(name: str, **fields) -> Task:
    """Compiles the standard library and other people's code once, so that tasks which start together do not each."""
    module = fields.get("workdir", ".")
    setup = inspect("go.rules.setup", module)
    fields = with_toolchains(fields, setup["toolchains"])
    return rule_task(
        name,
        fields,
        run = "go test -count=1 -p %s ./_keyrun || echo 'Tasks will compile what they need.'" % JOBS,
        inputs = [handle(inspect("go.rules.outside_imports", module))],
        caches = ["go-build"],
        **_with_downloads(setup, setup["has_downloads"], fields)
    )

def _go_task(name, command, flags, packages, with_tests, fields, then = "", **own):
    found = inspect("go.rules.packages", fields.get("workdir", "."), packages, with_tests, "deps" in fields)
    setup = inspect("go.rules.setup", found["module"])
    needs_compiler = "gcc" not in setup["toolchains"] and any([flag.lstrip("-") in _NEED_CGO for flag in flags])
    fields = with_toolchains(fields, setup["toolchains"] + (["gcc"] if needs_compiler else []))

    # All that follows -args, or a flag of the test's own, goes to the test.
    arguments = packages + flags if command[0] == "test" else flags + packages
    run = ["go"] + command + arguments
    sharded = _sharded(command, arguments) if command[0] == "test" else None
    if then:
        run = lines(words(run), then)
    elif found["may_be_empty"] and len(packages) == 1 and not packages[0].endswith("...") and "outputs" not in own:
        # `go test ./...` passes over a package that is for other platforms, and so must its own task.
        unless_empty = lines(
            "listed=$(%s 2>&1) || true" % words(["go"] + command + ["-n"] + arguments),
            'if grep "^package [^ ]*: build constraints exclude all" <<<"$listed"; then exit; fi',
        )
        run, sharded = lines(unless_empty, words(run)), sharded and lines(unless_empty, sharded)
    return rule_task(
        name,
        fields,
        run = run,
        sharded_run = sharded,
        inputs = [handle(found["inputs"])],
        caches = ["go-build"] if found["may_use_cache"] else [],
        after = [label("warm", setup["root"])],
        **(own | _with_downloads(setup, found["needs_downloads"], fields))
    )

def _sharded(command, arguments):
    """It skips the other shards' tests, so that -run keeps its meaning."""
    if any([word.lstrip("-").partition("=")[0] in ("skip", "test.skip", "list") for word in arguments if word.startswith("-")]):
        return False
    listing = words(["go", "test", "-list=."] + [word for word in arguments if word.lstrip("-") != "json"])
    return lines(
        PICK,
        'names=$(%s) || { echo "$names"; exit 1; }' % listing,
        "others=$(sed -nE '/^(Test|Example|Fuzz)[^[:space:][:punct:]]*(_[^[:space:][:punct:]]*)*$/p' <<<\"$names\" | pick 0 | paste -sd'|')",
        '%s -skip="^($others)\\$" %s' % (words(["go"] + command), words(arguments)),
    )

def _with_downloads(setup, needed, fields):
    folder = OUT + "/" + join(setup["root"], "go-modules")
    cache = {"GOMODCACHE": "/workspace/" + folder}
    if not needed:
        return {"env": _ENV}
    download = task(
        label("download", setup["root"]),
        run = lines(
            'mkdir -p "$GOMODCACHE" && go mod download -modcacherw',
            "# go needs only the unpacked copies, and the rest differs from run to run.",
            'cd "$GOMODCACHE" && rm -rf cache/download/sumdb cache/vcs',
            "find . -path './cache/*' -type f '(' -name '*.zip' -o -name '*.lock' ')' -delete",
        ),
        level = "declared",
        inputs = [handle(inspect("go.rules.manifests", setup["member"]))],
        outputs = [folder],
        workdir = setup["root"] or ".",
        env = cache,
        shared = True,
        **place(fields)
    )
    return {"env": _ENV | cache, "deps": [download]}
