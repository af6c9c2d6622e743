"""Variables that make toolchains work without conda's activation scripts, which keyrun does not run.

They follow from the packages alone, and are part of the sandbox contract.
"""

from keyrun.model import contract
from keyrun.model.environment import CONDA_SUBDIRS, Environment

_PROCESSORS = {"linux/amd64": "x86_64", "linux/arm64": "aarch64"}


def default_env(environment: Environment) -> dict[str, str]:
    names = {package.name_version_build[0] for package in environment.packages}
    processor = _PROCESSORS[environment.platform]
    env = {}
    if "go" in names:
        env["GOTOOLCHAIN"] = "local"
        # conda-forge's go has cgo on, whether or not there is a compiler.
        if f"gcc_impl_{CONDA_SUBDIRS[environment.platform]}" not in names:
            env["CGO_ENABLED"] = "0"
    if "rust" in names:
        env[f"CARGO_TARGET_{processor.upper()}_UNKNOWN_LINUX_GNU_LINKER"] = f"{processor}-conda-linux-gnu-cc"
    if "openjdk" in names:
        env["JAVA_HOME"] = f"{contract.TOOLCHAIN}/lib/jvm"
    return env
