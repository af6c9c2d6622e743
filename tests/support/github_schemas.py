"""GitHub's published schemas: checking a body, and filling in the fields that no test cares about."""

import importlib.util
import json
import sys
from functools import cache


@cache
def _models():
    if "githubkit" not in sys.modules:
        # The models need only githubkit's base classes. Its client is slow to import, and fails to with hishel 2.
        sys.modules["githubkit"] = importlib.util.module_from_spec(importlib.util.find_spec("githubkit"))
        from githubkit.module_hooks import lazy_module

        lazy_module.apply()
    from githubkit_schemas.v2026_03_10 import models

    return models


def check(name, body):
    """Raises ValueError. By default the models would accept invented fields, and "1" for a number."""
    getattr(_models(), name).model_validate_json(json.dumps(body), strict=True, extra="forbid")
    return body


class Refusal(Exception):
    def __init__(self, status, message, headers=None):
        self.answer = status, check("BasicError", {"message": message, "status": str(status)}), headers or {}


def found(value):
    if value is None:
        raise Refusal(404, "Not Found")
    return value


def filled(model, /, **fields):
    return _required(model) | fields


@cache
def _required(name):
    schema = getattr(_models(), name).model_json_schema(mode="validation")
    return _placeholder(schema, schema.get("$defs", {}))


def _placeholder(schema, definitions):
    if "$ref" in schema:
        return _placeholder(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if choices := schema.get("anyOf"):
        return None if {"type": "null"} in choices else _placeholder(choices[0], definitions)
    if "const" in schema or "enum" in schema:
        return schema.get("const") or schema["enum"][0]
    if schema.get("type") == "object":
        return {name: _placeholder(schema["properties"][name], definitions) for name in schema.get("required", ())}
    if schema.get("format") == "date-time":
        return "2026-01-01T00:00:00Z"
    return {"string": "x", "integer": 1, "number": 1, "boolean": False, "array": []}.get(schema.get("type"))
