"""go.sum and go.work.sum."""

from collections.abc import Iterator

from keyrun.egress.lockfiles.pin import Pin


def go_sum(text: str) -> Iterator[Pin]:
    for number, line in enumerate(text.splitlines(), 1):
        match line.split():
            case [module, version, checksum]:
                item = version.replace("/go.mod", ".mod") if version.endswith("/go.mod") else f"{version}.zip"
                yield Pin(module, item, checksum if checksum.startswith("h1:") else None)
            case [_, *_]:
                raise ValueError(f"line {number} is not a module, a version and a checksum")
