"""From Starlark files to checked task definitions."""

DISCOVERED = "(discovered)"
"""The name of the Starlark that discovery writes."""
