"""Records additions to the public surface in surface.txt. It refuses to record a break."""

import sys
from pathlib import Path

from tests.released.snapshot import breaks, parse, render
from tests.released.surface import surface

SNAPSHOT = Path(__file__).with_name("surface.txt")


def record(now, snapshot):
    if broken := breaks(parse(snapshot.read_text()), now):
        sys.exit("\n".join(["Nothing was recorded, for these were released and must keep working:", *broken]))
    snapshot.write_text(render(now))


if __name__ == "__main__":
    record(surface(), SNAPSHOT)
