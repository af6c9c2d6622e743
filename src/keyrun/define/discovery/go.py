"""Go modules and workspaces: a task for each package."""

import posixpath
from collections.abc import Iterator

from keyrun.define.analysis.go import rules as go
from keyrun.define.analysis.go.modules import build_list
from keyrun.define.analysis.go.sources import has_tests, sources
from keyrun.define.analysis.view import View
from keyrun.define.discovery.calls import Call, Note, Scope, Toolchains, task_name


def discover(view: View, scope: Scope) -> Iterator[Call | Note]:
    warmed = set()
    for manifest in scope.find(view, "go.mod"):
        module = posixpath.dirname(manifest)
        if any(name.startswith(("_", ".")) for name in module.split("/")):
            continue
        modules = build_list(view, module)
        packages = [package for package in go.packages_in(view, module) if scope.holds(package)]
        for folder in modules.outside:
            message = f'the module in "{folder}" is not in the repository\'s own files, so its imports are not known.'
            yield Note(manifest, f'{message} Add what it needs with override("test:*", extra_inputs = ["PATH"]).')
        shared = {"workdir": module} if module else {}
        common = shared | {"toolchains": Toolchains("GO", go.setup(view, module).toolchains)}
        if modules.root not in warmed and (len(packages) > 1 or len(modules.members) > 1):
            warmed.add(modules.root)
            yield Call("go:v1", "go_warm_cache", {"name": task_name("warm", modules.root)} | common, manifest)
        for package in packages:
            pattern = "." if package == module else f"./{package.removeprefix(module).lstrip('/')}"
            fields: dict[str, object]
            if has_tests(view, package):
                rule, fields = "go_test", {"name": task_name("test", package), "packages": [pattern]}
            elif sources(view, package, False).is_command:
                rule, fields = "go_binary", {"name": task_name("build", package), "package": pattern, "vet": True}
            else:  # `go test` compiles and vets a package with no tests too
                rule, fields = "go_test", {"name": task_name("build", package), "packages": [pattern], "kind": "build"}
            yield Call("go:v1", rule, fields | common, manifest)
