load("@keyrun//common", "OUT", "handle", "join", "label", "lines", "place", "rule_task", "with_toolchains", "words")

# One task does the work of a whole workspace.
_SIZE = {"cpus": 4, "memory": "8GiB", "timeout": "2h"}

_START = r'''
# On disk, where /tmp would count as memory.
root=/workspace/.keyrun/bazel
if [ "$PWD" = /workspace ]; then printf '\n.keyrun\n' >> .bazelignore; fi
bazel=(bazel --batch --output_user_root=$root)
if [ -x /opt/toolchain/bin/bazel-real ]; then
  # conda-forge's `bazel` splits arguments at spaces, and its inner programs look for libraries where they were built.
  bazel[0]=bazel-real
  bazel-real --ignore_all_rc_files --output_user_root=$root shutdown
  for program in $root/install/*/{process-wrapper,linux-sandbox,build-runfiles}; do
    [ -f $program ] || continue
    touch -r $program /tmp/date
    LC_ALL=C sed -i 's|/home/conda/feedstock_root/|/opt/toolchain/lib:/unused/|' $program
    touch -r /tmp/date $program
  done
fi
if [ -n "${HTTPS_PROXY:-}" ]; then
  keytool -importcert -noprompt -file "$SSL_CERT_FILE" -keystore /tmp/trust -storepass public
  bazel+=(--host_jvm_args=-Djavax.net.ssl.trustStore=/tmp/trust --host_jvm_args=-Djavax.net.ssl.trustStorePassword=public)
fi
'''.strip()

_EXPLAIN = r'''
if [ $status = 4 ]; then echo 'keyrun: Bazel found no test. If there is none to find, use bazel_build().'; fi
exit $status
'''.strip()

# By these Bazel blames the machine or itself.
_NOT_THE_CODE = [34, 36, 37, 38, 39, 45]

# Something elsewhere failed. Only an open task can tell by this: it is also what a refused download gives.
_OUTSIDE = [32]

# A result must follow from the inputs alone, so no other cache or machine takes part. Actions get the task's toolchains.
_FLAGS = [
    "--repository_cache=",
    "--disk_cache=",
    "--remote_cache=",
    "--remote_executor=",
    "--bes_backend=",
    "--action_env=PATH",
    "--host_action_env=PATH",
    "--color=no",
    "--curses=no",
    "--noshow_progress",
]

def bazel_test(name: str, *, targets: list[str] = ["//..."], flags: list[str] = [], **fields) -> Task:
    return _bazel_task(name, ["test", "--test_output=errors", "--test_env=PATH"], targets, flags, fields, kind = "test")

def bazel_build(name: str, *, targets: list[str] = ["//..."], flags: list[str] = [], **fields) -> Task:
    return _bazel_task(name, ["build"], targets, flags, fields)

def _bazel_task(name, command, targets, flags, fields, **own):
    folder = fields.get("workdir", ".")
    found = inspect("bazel.workspace", folder)
    if not found["toolchains"] and "toolchains" not in fields:
        fail('conda-forge has no Bazel "%s"; add toolchains = [host()] to use the one on this machine' % found["version"])
    fields = with_toolchains(fields, found["toolchains"])
    listed = fields.get("hosts")
    hosts = found["hosts"] + (listed or [])
    level = fields.get("level") or ("declared" if listed else {"nowhere": "sealed", "named": "declared"}.get(found["downloads"]))
    if level == None:
        level = "open"
        note(
            "%s: Bazel downloads from hosts that no file names, so a bare `keyrun run` leaves \"%s\" out." % (join(folder, found["marker"]), name) +
            " Run `keyrun run %s`. To have it reused, call %s() with hosts = […]." % (words([name]), "bazel_" + command[0]),
        )
    vendored, lock = [], ""
    if level == "declared" and found["can_vendor"] and "level" not in fields:
        out = OUT + "/" + join(folder, "bazel-vendor")
        vendored = ["--vendor_dir=/workspace/" + out + "/repos"] + (["--lockfile_mode=update"] if found["lock_is_off"] else [])
        own["deps"] = [_vendor(folder, out, vendored + flags, targets, hosts, fields)]
        lock = _copy_lock("/workspace/" + out + "/lock", "MODULE.bazel.lock")
        level = "sealed"
    return rule_task(
        name,
        {field: value for field, value in fields.items() if field != "hosts"},
        run = lines(_START, lock, _bazel(command, vendored + flags, targets) + " && exit || status=$?", _EXPLAIN),
        inputs = [handle(found["inputs"])],
        level = level,
        sharded_run = False,
        hosts = hosts if level == "declared" else [],
        machine_exit_codes = _NOT_THE_CODE + (_OUTSIDE if level == "open" else []),
        **(_SIZE | own)
    )

def _copy_lock(source, target):
    """Bazel writes none if it has taken nothing from a registry."""
    return "if [ -f %s ]; then %s; fi" % (words([source]), words(["cp", source, target]))

def _bazel(command, flags, targets):
    return '"${bazel[@]}" %s --jobs="$KEYRUN_CPUS" %s' % (words(command + _FLAGS), words(flags + ["--"] + targets))

def _vendor(folder, out, flags, targets, hosts, fields):
    return task(
        label("download", folder) + ":bazel",
        run = lines(
            _START,
            _bazel(["vendor"], flags, targets),
            _copy_lock("MODULE.bazel.lock", "/workspace/" + out + "/lock"),
            words(["rm", "-f", "/workspace/" + out + "/repos/bazel-external"]),
        ),
        level = "declared",
        hosts = hosts,
        inputs = [handle(inspect("bazel.fetch_inputs", folder))] + fields.get("inputs", []),
        deps = fields.get("deps", []),
        outputs = [out],
        workdir = folder,
        env = fields.get("env", {}),
        machine_exit_codes = _NOT_THE_CODE,
        shared = True,
        **place(fields)
    )
