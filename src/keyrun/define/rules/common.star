# Shared by keyrun's rule libraries, and no part of their interface.

OUT = ".keyrun/out"

# Compilers at once, for a shell. With one for each processor, a large machine would exceed the task's memory.
JOBS = "$(($(nproc) < 8 ? $(nproc) : 8))"

_PLACE = ("toolchains", "root", "platform")

def quote(word: str) -> str:
    plain = word and all([c.isalnum() or c in "@%+=:,./_-" for c in word.elems()])
    return word if plain else "'" + word.replace("'", "'\\''") + "'"

def words(arguments: list[str]) -> str:
    return " ".join([quote(word) for word in arguments])

def lines(*commands) -> str:
    """A script, without the commands that are empty."""
    return "\n".join([command for command in commands if command])

def join(folder: str, name: str) -> str:
    return name if folder in ("", ".") else folder + "/" + name

def label(verb: str, folder: str) -> str:
    return verb + ":" + (folder or ".")

def handle(found: dict) -> Files:
    """For a set of files in an answer of inspect()."""
    return Files(files = found["files"])

def with_toolchains(fields: dict, specs: list[str]) -> dict:
    """The caller's toolchains if it names any, else those that the repository asks for."""
    return fields if "toolchains" in fields else dict(fields, toolchains = [toolchain(spec) for spec in specs])

def place(fields: dict) -> dict:
    """The caller's fields that the tasks which prepare for it must share."""
    return {name: value for name, value in fields.items() if name in _PLACE}

def rule_task(name: str, fields: dict, **own) -> Task:
    """The caller's lists and variables add to the rule's own, and its other fields replace them."""
    if "run" in fields:
        own["sharded_run"] = None
    for field, value in fields.items():
        if field in own and field not in ("run", "sharded_run") and type(value) == "list":
            own[field] = own[field] + value
        elif field in own and type(value) == "dict":
            own[field] = own[field] | value
        else:
            own[field] = value
    return task(name, **own)
