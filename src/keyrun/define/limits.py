"""How much definitions may take. The figures are also in docs/limits.md."""

import resource
from contextlib import suppress

CPU_LIMIT_S = 5
TASKS_PER_EXTRA_S = 5000
"""Large graphs earn more time, so that a slow machine does not refuse what a fast one accepts."""
WALL_LIMIT_S = 30
MEMORY_LIMIT = 1 << 30
MAX_TASKS = 50_000
MAX_SHARDS = 256
MAX_LOAD_DEPTH = 50
MAX_PRINTS = 1000
MAX_FILE_SIZE = 16 << 20
MAX_DECLARED_SIZE = 64 << 20
"""Of all tasks together, as JSON."""
MAX_ARGUMENT_SIZE = 100_000
"""Linux refuses an argument or a variable of more than 128 KiB."""
MAX_COMMAND_SIZE = 1 << 20
MAX_COMMAND_PARTS = 2500
"""Arguments and variables together. Bubblewrap takes 9,000 words, and a variable costs three."""
MAX_EMITTED_TASKS = 10_000
"""In one run, from all emitters together."""
MAX_EMIT_DEPTH = 4


def set_limit(limit: int, value: int) -> None:
    with suppress(ValueError):  # a lower hard limit is already in force
        resource.setrlimit(limit, (value, resource.getrlimit(limit)[1]))
