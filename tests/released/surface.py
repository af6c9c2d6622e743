"""The public surface, as the product itself declares it."""

import ast
import asyncio
import io
import os
import re
import tempfile
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import get_type_hints
from unittest.mock import patch
from urllib.parse import quote

import click
import httpx
from fastapi.openapi.utils import get_openapi
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

import keyrun
from keyrun.api import app as api
from keyrun.api.routing import Routes, shape
from keyrun.cache import routes as cache_routes
from keyrun.cache import wire
from keyrun.ci.config import Config
from keyrun.ci.home import Home
from keyrun.ci.hub import Hub
from keyrun.cli import commands, main
from keyrun.client.insights import Source
from keyrun.client.placements import Requests
from keyrun.console.served import ServedConsole
from keyrun.define import interpreter, labels
from keyrun.mcp import actions, pages, placement, pools, served, server
from keyrun.model.errors import KeyrunError
from keyrun.model.plain import fields_of, plain_error
from tests.released.shown_types import answered_by, printed_by
from tests.support.mcp import on_stdio
from tests.support.repo import Repo, clean_env

SOURCES = Path(keyrun.__file__).parent
DOCS = Path(__file__).parents[2] / "docs"
_ONLY_REFUSE = ("keyrun runner placement approve",)
_SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "null"}


def surface():
    found = _Surface()
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, KEYRUN_HOME=folder), Hub(Home()) as hub:
        found.add_command("keyrun", _all_commands())
        found.add_server(hub)
        found.add_tools(Repo(folder, clean_env(Path(folder))))
    found.add_starlark()
    found.add_settings()
    return found.entries


class _Surface:
    def __init__(self):
        self.entries = {"error": {name: set() for name in plain_error(KeyrunError("", "", ""))["error"]}}
        self._shown, self._of_routes = set(), {}

    def add_command(self, path, command):
        members = self.entries[f"command {path}"] = {}
        arguments = [each for each in command.params if isinstance(each, click.Argument)]
        for each in command.params:
            kinds = {f"'{choice}'" for choice in getattr(each.type, "choices", ())}
            kinds = kinds or (set() if getattr(each, "is_flag", False) else {each.type.name.split()[0]})
            kinds |= {"many"} if each.multiple or each.nargs == -1 else set()
            names = [f"argument{arguments.index(each) + 1}"] if each in arguments else each.opts + each.secondary_opts
            members |= {name + "!" * each.required: kinds for name in names}
        if "--json" in members and path not in _ONLY_REFUSE:
            members["prints"] = self._values(printed_by(command.callback), path)
        for name, below in sorted(getattr(command, "commands", {}).items()):
            self.add_command(f"{path} {name}", below)

    def add_server(self, hub):
        console = ServedConsole(hub)
        app = api.make_app(hub, "http://127.0.0.1", console)
        self._add_routes("route", app.openapi())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Duplicate Operation ID")  # a page's GET and HEAD
            self._add_routes("page", get_openapi(title="console", version="1", routes=console._app.routes))
        for module in vars(api).values():
            for route in routes.router.routes if isinstance(routes := getattr(module, "routes", None), Routes) else ():
                if fields_of(returned := get_type_hints(route.endpoint)["return"]):
                    self._of_routes[f"{min(route.methods)} {_unnamed(route.path)}"] = [returned]
                    self._shown.add(returned)
        unlisted = [route.path for route in app.routes if type(route).__name__ == "Route"]
        unlisted += [*cache_routes.PREFIXES, *cache_routes._ROUTES, wire.ROUTES]
        self.entries |= {f"route * {path}": {} for path in unlisted}
        app.build_middleware_stack()  # the guard registers its metrics
        for metric in app.state.registry.collect():
            if metric.name.startswith("keyrun_"):
                members = {"type": {metric.type}} | dict.fromkeys(getattr(metric, "_labelnames", ()), frozenset())
                self.entries[f"metric {metric.name}"] = members

    def add_tools(self, repo):
        shared = (actions.ActionsTools, placement.PlacementTools, pools.PoolTools)
        for (place, own), tools in zip(
            (("stdio", server._Tools), ("served", served.ServedTools)), asyncio.run(_listed_tools(repo)), strict=True
        ):
            for tool in tools:
                method = next(getattr(each, tool.name) for each in (own, *shared) if hasattr(each, tool.name))
                met = answered_by(method, (Source, Requests), (own, served.ServedTools), self._of_routes)
                # What no command or route shows is only handled on the way.
                answers = self._values((kind for kind in met if kind in self._shown), tool.name)
                members = self._members(tool.input_schema, tool.input_schema, is_input=True)
                self.entries[f"tool {place} {tool.name}"] = members | {"answers": answers}
        partial = pages.paged({"list": [0]}, ["list"], 1, 1) | pages.bounded({"list": [0] * pages.MAX_ANSWER})
        self.entries["tool answer that is not whole"] = {
            name: set(value) if isinstance(value, dict) else set() for name, value in partial.items() if name != "list"
        }

    def add_starlark(self):
        self.entries["starlark extensions"] = dict.fromkeys(interpreter._EXTENSIONS, frozenset())
        files = {"": SOURCES / "define/prelude.star"}
        files |= {f"@keyrun//{path.stem.replace('.', ':')} ": path for path in Path(labels.RULES).glob("*.*.star")}
        for label, path in files.items():
            for node in ast.parse(path.read_text()).body:
                if isinstance(node, ast.FunctionDef) and node.name[0] != "_":
                    self.entries[f"starlark {label}{node.name}"] = _parameters(node)
                elif isinstance(node, ast.Assign) and node.targets[0].id[0] != "_":
                    fields = {each.arg: _written_kinds(each.value) for each in getattr(node.value, "keywords", ())}
                    self.entries[f"starlark {label}{node.targets[0].id}"] = fields

    def add_settings(self):
        schema = Config.model_json_schema()
        self.entries["keyrun.toml"] = self._members(schema, schema, is_input=True)

        def variables(paths):
            return {name for path in paths for name in re.findall(r"\bKEYRUN_[A-Z_]*[A-Z]\b", path.read_text())}

        in_code = variables(path for suffix in ("py", "star", "sh") for path in SOURCES.rglob(f"*.{suffix}"))
        self.entries["variables"] = dict.fromkeys(in_code & variables(DOCS.glob("*.md")), frozenset())

    def _add_routes(self, word, document):
        for path, operations in sorted(document["paths"].items()):
            for method, operation in sorted(each for each in operations.items() if each[0] != "head"):
                members = self.entries[f"{word} {method.upper()} {_unnamed(path)}"] = {}
                for each in (each for each in operation.get("parameters", ()) if each["in"] != "path"):
                    name = {"query": "?", "header": "header:"}[each["in"]] + each["name"] + "!" * each["required"]
                    members[name] = self._kinds(each["schema"], document, is_input=True)
                if body := operation.get("requestBody"):
                    members["takes" + "!" * body.get("required", False)] = self._content(body, document, is_input=True)
                for status, answer in operation["responses"].items():
                    if status[0] in "23" and word == "route":
                        members[status] = self._content(answer, document, is_input=False)

    def _content(self, body, document, *, is_input):
        return {
            kind
            for media, each in body.get("content", {}).items()
            for kind in (self._kinds(each["schema"], document, is_input=is_input) if each.get("schema") else [media])
        }

    def _values(self, types, whose):
        types = sorted(set(types), key=repr)
        assert types, f"shown_types.py cannot tell what `{whose}` shows: give its renderer or its operation a type"
        self._shown.update(types)
        schemas = (shape(each).model_json_schema() for each in types)
        return {kind for schema in schemas for kind in self._kinds(schema, schema, is_input=False)}

    def _members(self, schema, document, *, is_input):
        required = schema.get("required", ()) if is_input else ()
        return {
            name + "!" * (name in required): self._kinds(each, document, is_input=is_input)
            for name, each in schema["properties"].items()
        }

    def _kinds(self, schema, document, *, is_input):
        def of(*schemas, nesting=""):
            return {kind + nesting for each in schemas for kind in self._kinds(each, document, is_input=is_input)}

        if not isinstance(schema, dict):
            return {"any"}
        if "$ref" in schema:
            target = document
            for part in schema["$ref"].split("/")[1:]:
                target = target[part]
            return of(target)
        if either := schema.get("anyOf") or schema.get("oneOf"):
            return of(*either)
        if "enum" in schema or "const" in schema:
            return {f"'{quote(str(value))}'" for value in schema.get("enum") or [schema["const"]]}
        if "properties" in schema:
            return {self._named(schema["title"], self._members(schema, document, is_input=is_input))}
        if schema.get("type") == "array":
            return of(*schema.get("prefixItems") or [schema.get("items")], nesting="[]")
        if schema.get("type") == "object":
            values = schema.get("patternProperties", {}).values() or [schema.get("additionalProperties")]
            return of(*values, nesting="{}")
        return {_SCALARS.get(schema.get("type"), "any")}

    def _named(self, title, members):
        """Types of one name and with other fields are told apart by primes."""
        while self.entries.setdefault(f"type {title}", members) != members:
            title += "'"
        return f"@{title}"


def _all_commands():
    """Some are declared only when their group is named."""
    with redirect_stdout(io.StringIO()):
        main._dispatch(["--help"])
        for name in list(commands.keyrun.commands):
            main._dispatch([name, "--help"])
    return commands.keyrun


async def _listed_tools(repo):
    async with on_stdio(repo) as client:
        on_laptop = (await client.list_tools()).tools
    app = served.served_app("http://127.0.0.1")
    async with (
        app.router.lifespan_context(app),
        httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http,
        Client(streamable_http_client("http://127.0.0.1/mcp", http_client=http)) as client,
    ):
        return on_laptop, (await client.list_tools()).tools


def _unnamed(path):
    return re.sub(r"\{[^}]*\}", "{}", path)


def _parameters(function):
    given = function.args
    defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults + given.kw_defaults
    members = {
        each.arg + "!" * (default is None): _written_kinds(each.annotation)
        | ({f"position{given.args.index(each) + 1}"} if each in given.args else set())
        for each, default in zip(given.args + given.kwonlyargs, defaults, strict=True)
    }
    return members | {mark: set() for mark, rest in (("*", given.vararg), ("**", given.kwarg)) if rest}


def _written_kinds(node):
    if isinstance(node, ast.BinOp):
        return _written_kinds(node.left) | _written_kinds(node.right)
    if isinstance(node, ast.Subscript):
        inner, nesting = (node.slice.elts[1], "{}") if node.value.id == "dict" else (node.slice, "[]")
        return {kind + nesting for kind in _written_kinds(inner)}
    return {ast.unparse(node) if node else "any"}
