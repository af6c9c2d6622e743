"""What arrives from other machines: frames, envelopes, webhooks, lockfiles' pins, registries' pages and requests."""

import io
import json
import socket
from contextlib import suppress

import h11

from keyrun.egress.addresses import normalized
from keyrun.egress.messages import Unavailable, page
from keyrun.egress.pins import Pins
from keyrun.egress.routes import simple_pages
from keyrun.egress.routes.context import reading
from keyrun.egress.server import Server
from keyrun.egress.upstream import Page
from keyrun.forge import webhooks
from keyrun.model.errors import UsageError
from keyrun.model.files import EXECUTABLE, FILE, FOLDER, LINK, SUBMODULE, File
from keyrun.remote import frames
from keyrun.sandbox.vm.guest import wire
from keyrun.signing import dsse
from keyrun.source.objects import Objects
from tests.fuzz.mutation import fuzzed, sample
from tests.fuzz.trees import tree_in

SHA = "a1" * 20
EMPTY = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
SIGNER, STATEMENT = dsse.Signer(bytes(32)), {"subject": [1]}
WEBHOOK = {
    "action": "rerequested",
    "repository": {"full_name": "o/r"},
    "sender": {"login": "a", "type": "Bot"},
    "ref": "refs/heads/a",
    "ref_type": "tag",
    "after": SHA,
    "check_run": {"name": "keyrun/a", "head_sha": SHA},
    "pull_request": {"number": 7, "head": {"sha": SHA}},
    "workflow_job": {"labels": ["keyrun-4c"], "run_id": 1},
}
INDEX_PAGE = '<base href="/a/"><![if x]><a href="p-1.tar.gz#sha256=aa" data-yanked data-core-metadata="a=b">&gt;</a>'
PROXIED = [
    "GET /npm/@s%2fp?a=b HTTP/1.1\r\nHost: a\r\n\r\nCONNECT registry.test:443 HTTP/1.1\r\nHost: a\r\n\r\n",
    "POST http://u:p@[::1]:80/a#b HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n",
]
LOCKFILES = [sample(f"{name}.txt") for name in ("go", "rust", "npm", "pnpm", "uv", "pip")]
LOCKFILES += ['-- bun.lock --\n{"packages": {"p": ["p@1.0.0", "", {}, "sha512-AA=="],},}\n']


@fuzzed([f"{'a' * 64} 3\nabc{'b' * 64} 0\n{'c' * 64} 2\n\n\0"])
def test_blobs_in_one_body(data):
    with suppress(UsageError):
        blobs = [(digest, size, [b"".join(chunks)]) for digest, size, chunks in frames.unframed(io.BytesIO(data))]
        again = frames.unframed(io.BytesIO(b"".join(frames.framed(blobs))))
        assert [(digest, size, [b"".join(chunks)]) for digest, size, chunks in again] == blobs


@fuzzed([(wire.frame(wire.OUTPUT, 1, b"a b") + wire.frame(wire.PULSE) + wire.frame(wire.DATA, 0, b"c")).decode()])
def test_a_guests_frames(data):
    reader = wire.Frames(100)
    with suppress(wire.Violation):
        read = [each for at in range(0, len(data), 5) for each in reader.feed(data[at : at + 5])]
        assert data.startswith(b"".join(wire.frame(*each) for each in read))


@fuzzed([SIGNER.sign(STATEMENT).decode()], "[" * 100_000)
def test_an_envelope_gives_what_was_signed_or_nothing(data):
    dsse.key_id_of(data)
    with suppress(ValueError):
        assert dsse.verify(data, SIGNER.public_key) == STATEMENT


@fuzzed(json.dumps(WEBHOOK | {"action": action}) for action in ("rerequested", "opened", "queued"))
def test_a_webhook_gives_an_event_that_can_be_stored(data):
    for name in ("push", "delete", "check_run", "pull_request", "workflow_job"):
        with suppress(UsageError):
            json.dumps(webhooks.parse(data, {"x-github-event": name}), ensure_ascii=False).encode()


@fuzzed(LOCKFILES, inputs=100)
def test_lockfiles_pin_or_are_noted(data):
    files = tree_in(data)
    listed = [File(path, FILE, "") for path in files]
    pins = Pins([(listed, lambda wanted: ([files[each.path]] for each in wanted))], print)
    for ecosystem in ("pypi", "npm", "go", "crates"):
        pins.packages(ecosystem)


@fuzzed([INDEX_PAGE], "<![{}]>")
def test_a_python_indexs_page_is_written_as_it_is_read(data):
    with suppress(Unavailable):
        with reading(url := "https://registry.test/simple/p/"):
            entries = [entry for entry in simple_pages.read(Page(data, "text/html", url))[1] if entry["filename"]]
        written = simple_pages.write("http://127.0.0.1", "p", entries, "text/html").body.read()
        again = simple_pages.read(Page(written, "text/html", url))[1]
        assert [entry["filename"] for entry in again] == [entry["filename"] for entry in entries]


@fuzzed(PROXIED)
def test_a_request_to_the_proxy_is_handed_on_with_a_normal_address_or_refused(data):
    def answer(request):
        assert normalized(request.url) == request.url
        return page(b"served")

    task, proxy = socket.socketpair()
    with task, proxy, suppress(h11.ProtocolError):  # which ends that connection
        task.sendall(data[:50_000])
        task.shutdown(socket.SHUT_WR)
        Server(answer, None, print)._converse(proxy, None)


@fuzzed(["100644 a b\0" + "1" * 20 + "40000 é\0" + "\n" * 20 + "100775 c\0" + "\0" * 20])
def test_a_git_tree_has_only_modes_that_keyrun_knows(data):
    objects = Objects(None, ())
    objects.read_all = lambda _: [data]
    for mode, git_id in objects.entries(SHA).values():
        assert (mode in (FILE, EXECUTABLE, LINK, FOLDER, SUBMODULE), len(git_id)) == (True, 40)
