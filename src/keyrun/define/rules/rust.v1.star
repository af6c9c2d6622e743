load("@keyrun//common", "JOBS", "OUT", "handle", "join", "label", "lines", "place", "quote", "rule_task", "with_toolchains", "words")
load("@keyrun//shard_programs", "CARGO_RUNNER")

# Debug information would double what is compiled, linked and stored, and a panic names its line without it.
_ENV = {"CARGO_INCREMENTAL": "0", "CARGO_PROFILE_DEV_DEBUG": "0", "CARGO_PROFILE_TEST_DEBUG": "0"}

_PROFILE_FOLDERS = {"dev": "debug", "test": "debug", "bench": "release"}

# With these, cargo tests a library even if its manifest says not to.
_EVERY_LIBRARY = ("--lib", "--all-targets", "--doc")

# A file from the store has the date of every input, which cargo takes for fresh. So a compiled library
# comes with the digests of its sources, and is unpacked only where those are the same.
_PACK = "tar --create --sort=name --mtime=@946684800 --owner=0 --group=0 --numeric-owner"

_TARGETS = ("--lib", "--bin", "--test", "--bench", "--example", "--all-target")

def cargo_test(name: str, *, crate: str = ".", flags: list[str] = [], **fields) -> Task:
    purpose = "whole" if any([flag in _EVERY_LIBRARY for flag in flags]) else "test"
    found, setup, fields = _look_at(crate, purpose, fields)
    own = _prepared(setup, found, "test", fields)
    run = words(["cargo", "test", "--no-fail-fast"] + _selecting(found))
    if found["is_whole"] and setup["has_siblings"]:
        if "--no-default-features" not in flags:
            run = lines(_unified_features(found["package"]), run + ' --features="$features"')
        run = lines("cargo build --workspace --profile=test  # the tests may start other crates' programs", run)
    run, rest = lines(own["run"], run), " " + words(flags) if flags else ""

    # --format would also change the list from which a shard picks its tests.
    is_listed = "--format" not in [flag.partition("=")[0] for flag in flags]
    sharded = "--doc" not in flags and is_listed and lines(CARGO_RUNNER, run + _to_one_shard(flags) + rest)
    return rule_task(name, fields, kind = "test", sharded_run = sharded, **(own | {"run": run + rest}))

def _to_one_shard(flags):
    """Examples in the documentation cannot be picked by name, so the first shard has them all."""
    own = flags[:flags.index("--")] if "--" in flags else flags
    has_examples = not any([flag.partition("=")[0].rstrip("s") in _TARGETS or flag == "--benches" for flag in own])
    runner = " --config " + quote('target."cfg(all())".runner="/tmp/keyrun-shard"')
    return runner + (' $([ "$KEYRUN_SHARD_INDEX" = 0 ] || echo --tests)' if has_examples else "")

def cargo_binary(
        name: str,
        *,
        crate: str = ".",
        bin: None | str = None,
        out: None | str = None,
        profile: str = "release",
        flags: list[str] = [],
        **fields) -> Task:
    found, setup, fields = _look_at(crate, "binary", fields)
    bin = bin or found["package"]
    out = out or "bin/" + bin
    own = _prepared(setup, found, profile, fields)
    run = lines(
        own["run"],
        words(["cargo", "build", "--profile=" + profile, "--bin=" + bin] + _selecting(found) + flags),
        "# For a named target, it is one folder further down.",
        "built=$(find target -maxdepth 3 -type f -path %s)" % quote("*/%s/%s" % (_PROFILE_FOLDERS.get(profile, profile), bin)),
        'install -D "$built" ' + quote("/workspace/" + out),
    )
    return rule_task(name, fields, outputs = [out], **(own | {"run": run}))

def cargo_task(name: str, *, run: str, workspace: str = ".", **fields) -> Task:
    """Any command, in the root of the whole workspace, with other people's crates at hand."""
    found, setup, fields = _look_at(workspace, "anything", fields)
    own = _prepared(setup, found, None, fields)
    return rule_task(name, fields, **(own | {"run": lines(own["run"], run)}))

def _look_at(crate, purpose, fields):
    setup = inspect("rust.rules.setup", crate)
    return inspect("rust.rules.build", crate, purpose), setup, with_toolchains(fields, setup["toolchains"])

def _selecting(found):
    return ["--package=" + found["package"]] if found["is_whole"] else ["--workspace"]

def _unified_features(package):
    """Those of its own that other members turn on. --package would leave them off, and their tests out."""
    tree = "cargo tree --workspace --depth=0 --prefix=none --no-dedupe --format='{p} |{f}'"
    return "features=$(%s | sed -n %s | paste -sd,)" % (tree, quote("s/^%s v.* |//p" % package))

def _folder(setup):
    return OUT + "/" + join(setup["root"], "cargo")

def _common(setup, fields):
    """For every task that runs cargo with no network."""
    own = {
        "workdir": setup["root"] or ".",
        "env": _ENV | {"CARGO_NET_OFFLINE": "true", "CARGO_TARGET_DIR": "/workspace/" + join(setup["root"], "target")},
        "run": 'export CARGO_BUILD_JOBS="${CARGO_BUILD_JOBS:-%s}"' % JOBS,
        "memory": "8GiB",
        "deps": [],
    }
    if setup["has_downloads"]:
        own["deps"] = [_download(setup, fields)]
        own["run"] += "\ninstall -D %s ~/.cargo/config.toml" % quote("/workspace/%s/download/config.toml" % _folder(setup))
    return own

def _prepared(setup, found, profile, fields):
    """The fields of a task that finds other people's crates compiled, and for a test the workspace's own too."""
    own = _common(setup, fields) | {"inputs": [handle(found["inputs"])]}
    if not setup["stand_ins"] or not profile:
        return own
    own["deps"] += [_third_party(setup, profile, fields)]
    if found["is_whole"]:
        return own
    packed = "/workspace/" + _folder(setup)
    own["run"] = lines(
        own["run"],
        "tar --extract --skip-old-files --file=" + quote(packed + "/stand-ins.tar"),
        "sed -i -f keyrun-versions.sed Cargo.lock",
    )

    # The caller's own files may belong to a library, and the task that compiles it would not have them.
    if profile == "test" and found["libraries"] and not fields.get("deps") and not fields.get("inputs"):
        own["deps"] += [_library(setup, library, fields) for library in found["libraries"]]
        own["run"] = lines(
            own["run"],
            "for library in %s/libraries/*.tar; do" % quote(packed),
            '  if sha256sum --check --status "${library%.tar}.sources" 2>/dev/null; then tar --extract --file="$library"; fi',
            "done",
        )
    return own

def _download(setup, fields):
    folder = _folder(setup) + "/download"
    vendor = "vendor --respect-source-config %s >%s" % (quote("/workspace/%s/crates" % folder), quote("/workspace/%s/config.toml" % folder))
    run = "cargo " + vendor
    if setup["is_locked"]:
        # Cargo mends a lock that is behind the manifests, and needs the whole index for that.
        run = "cargo --config 'source.crates-io.replace-with=\"keyrun-locked\"' %s ||\n%s" % (vendor, run)
    return task(
        label("download", setup["root"]),
        run = lines("mkdir -p " + quote("/workspace/" + folder), run),
        level = "declared",
        hosts = setup["hosts"],
        inputs = [handle(inspect("rust.rules.skeleton", setup["root"], True))],
        outputs = [folder],
        workdir = setup["root"] or ".",
        shared = True,
        **place(fields)
    )

def _third_party(setup, profile, fields):
    own = _common(setup, fields)
    packed = _folder(setup) + "/stand-ins.tar"
    build = words(["cargo", "build", "--workspace", "--profile=" + profile] + (["--tests"] if profile == "test" else []))
    own["run"] = lines(
        own["run"],
        "%s || %s --keep-going || echo 'The tasks that need those crates will show the error.'" % (build, build),
        words(["cargo", "clean", "--quiet", "--profile=" + profile] + ["--package=" + name for name in setup["stand_ins"]]),
        "mkdir -p target %s && rm -f target/.rustc_info.json" % quote("/workspace/" + _folder(setup)),
        "# From here on the stand-ins have nothing to test.",
        "find . -name keyrun-empty.rs -printf '%p\\0%h/Cargo.toml\\0' | sort -z >/tmp/stand-ins",
        "xargs -0 -r sed -i '/^\\[lib\\]$/,/^\\[/s/^test = true$/test = false/' </tmp/stand-ins",
        "%s --file=%s Cargo.lock --null --files-from=/tmp/stand-ins" % (_PACK, quote("/workspace/" + packed)),
    )
    return task(
        label("deps", setup["root"]) + ("" if profile == "test" else ":" + profile),
        inputs = [handle(inspect("rust.rules.skeleton", setup["root"], True))],
        outputs = [join(setup["root"], "target"), packed],
        shared = True,
        **(own | place(fields))
    )

def _library(setup, folder, fields):
    """Returns the task's name. Libraries are listed after those that they need, so this never goes deep."""
    key = repr(["rust library", folder, place(fields)])
    return recall(key) or remember(key, _library_task(setup, folder, fields).name)

def _library_task(setup, folder, fields):
    found = inspect("rust.rules.build", folder or ".", "library")
    own = _prepared(setup, found, "test", place(fields))
    packed = "%s/libraries/%s.tar" % (_folder(setup), found["package"])
    digests = packed.removesuffix(".tar") + ".sources"
    no_sources = ["-name", "Cargo.toml", "-o", "-name", "Cargo.lock", "-o", "-name", "keyrun-empty.rs", "-o", "-name", "keyrun-versions.sed"]
    for path in [OUT, join(setup["root"], "target")] + setup["vendored"]:
        no_sources += ["-o", "-path", "/workspace/" + path]
    own["run"] = lines(
        own["run"],
        "cargo test --workspace --no-run",
        "mkdir -p " + quote("/workspace/%s/libraries" % _folder(setup)),
        "find target -mindepth 3 -newer %s ! -type d ! -path '*keyrun[-_]user-*' -print0 | sort -z |" % quote("/workspace/%s/stand-ins.tar" % _folder(setup)),
        "  %s --file=%s --null --files-from=-" % (_PACK, quote("/workspace/" + packed)),
        "# Only now, since a build script may write sources.",
        "find /workspace '(' %s ')' -prune -o -type f -print0 | sort -z |" % words(no_sources),
        "  xargs -0 sha256sum >" + quote("/workspace/" + digests),
    )
    return task(label("library", folder), outputs = [packed, digests], shared = True, **(own | place(fields)))
