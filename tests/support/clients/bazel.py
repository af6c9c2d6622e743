"""Bazel, whose remote cache comes from the file that BAZELRC names."""

from tests.support.clients.base import Client
from tests.support.clients.install import java_home, launch

# Bazel's built-in rules depend on these modules, which only its public registry has. Empty ones stand in.
BUILT_IN = ("apple_support", "buildozer", "platforms", "protobuf", "rules_cc", "rules_java", "rules_license")
BUILT_IN += ("rules_python", "rules_shell", "zlib")
RULE = """def _copy(ctx):
    out = ctx.actions.declare_file("copied")
    ctx.actions.run_shell(
        inputs = [ctx.file.src],
        outputs = [out],
        command = 'touch "$1" && cp "$2" "$3"',
        arguments = [ctx.attr.marker, ctx.file.src.path, out.path],
        use_default_shell_env = True,
    )
    return [DefaultInfo(files = depset([out]))]

copy = rule(_copy, attrs = {"src": attr.label(allow_single_file = True), "marker": attr.string()})
"""
BUILD = """load(":rule.bzl", "copy")
platform(name = "here")
copy(name = "copy", src = "salt", marker = "{}")
"""
OPTIONS = ["--registry=file://%workspace%/stubs", "--lockfile_mode=off", "--incompatible_autoload_externally="]
OPTIONS += [f"--override_module={name}=%workspace%/stubs/{name}" for name in BUILT_IN]
OPTIONS += ["--host_platform=//:here", "--platforms=//:here", "--spawn_strategy=local", "--action_env=LD_LIBRARY_PATH"]


class Bazel(Client):
    product = "bazel-bin/copied"

    def files(self):
        return {f"stubs/{name}/MODULE.bazel": f'module(name = "{name}")\n' for name in BUILT_IN} | {
            ".bazelignore": "stubs",
            ".bazelrc": "".join(f"common {option}\n" for option in OPTIONS),
            "MODULE.bazel": 'module(name = "app")\n',
            "rule.bzl": RULE,
            "BUILD": BUILD.format(self.marker),
            "salt": self.salt,
        }

    def variables(self, temporary):
        return {"JAVA_HOME": java_home("bazel")}

    def command(self):
        startup = ["--batch", "--nosystem_rc", f"--output_user_root={self.home}/bazel"]
        startup.append(f"--install_base={self.folder}/install")  # only Bazel's own program, so builds share it
        startup.append("--host_jvm_args=-XX:TieredStopAtLevel=1")  # it ends before optimizing could pay
        return [*launch("bazel"), *startup, "build", "//:copy"]
