"""Reading each try's log and reports."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from keyrun.diagnose.conclude import conclude
from keyrun.diagnose.excerpt import Log
from keyrun.diagnose.findings import Findings, decode
from keyrun.diagnose.scan import Scanner
from keyrun.diagnose.sources import Sources
from keyrun.model.files import EXECUTABLE, FILE, Contents, File
from keyrun.model.ids import Digest
from keyrun.model.results import Execution
from keyrun.store.blobs import Blobs
from keyrun.store.trees import read_tree

if TYPE_CHECKING:
    from keyrun.diagnose.junit import Report

_MAX_REPORTS = 10_000

Mask = Callable[[bytes], bytes]


def sources_of(files: Sequence[File], contents: Contents, workdir: str) -> Sources:
    def read(path: str) -> bytes:
        with closing(contents([file for file in files if file.path == path])) as found:
            return b"".join(chunk for chunks in found for chunk in chunks)

    return Sources((file.path for file in files), workdir, read)


def findings_of(
    blobs: Blobs, scanner: Scanner, log: Log, reports: Digest | None, sources: Sources, passed: bool, mask: Mask = bytes
) -> Findings:
    return conclude(scanner, log, dict(_reports(blobs, reports, sources, mask)) if reports else {}, sources, passed)


def stored_findings(blobs: Blobs, execution: Execution, sources: Callable[[], Sources]) -> list[Findings]:
    """One for each try. Raises BadBlob if they are gone."""
    if execution.findings:
        return decode(blobs.read(execution.findings))
    if execution.outputs:
        return [Findings(passed=True)]
    scanner = Scanner()  # an earlier release stored none
    for chunk in blobs.chunks(execution.log):
        scanner.feed(chunk)
    return [findings_of(blobs, scanner, lambda: blobs.chunks(execution.log), execution.reports, sources(), False)]


def _reports(blobs: Blobs, tree: Digest, sources: Sources, mask: Mask) -> Iterator[tuple[str, "Report"]]:
    from keyrun.diagnose.junit import MAX_SIZE, read_report

    files = read_tree(blobs, tree)
    folders = {file.path for file in files if not file.content}
    # A folder of reports holds other files too.
    named = (file for file in files if file.path.endswith(".xml") or file.path.rpartition("/")[0] not in folders)
    for file in [file for file in named if file.mode in (FILE, EXECUTABLE)][:_MAX_REPORTS]:
        data = bytearray()
        for chunk in blobs.chunks(file.content):
            data += chunk
            if len(data) > MAX_SIZE:
                break
        yield file.path, read_report(mask(bytes(data)), sources)
