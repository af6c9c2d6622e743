"""From Starlark files to checked task definitions."""
