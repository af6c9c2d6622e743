"""Secrets leave a log in every common spelling, however it is cut into chunks, and nothing else does."""

import base64
import html
import json
import random
import re
import shlex
import subprocess
import tracemalloc
from urllib.parse import quote, quote_plus
from xml.sax.saxutils import escape

import pytest

from keyrun.execute.masking import Masker
from keyrun.execute.spellings import spellings

AWKWARD = """p@ss w/o'rd"<&>$é\\+~?>>>???"""
KEY = "-----BEGIN KEY-----\nMIIEvQIBADANBgkqhkiG9w0B\nAQEFAASCBKcwggSjAgEAAoIB\nx=\n-----END KEY-----\n"


def streamed(masker, text, size):
    return b"".join(masker.feed(text[at : at + size]) for at in range(0, len(text), size)) + masker.flush()


@pytest.mark.parametrize(
    ("secrets", "text", "expected"),
    [
        ([], b"as it \xff was", b"as it \xff was"),
        ([""], b"as it was\nCg==", b"as it was\nCg=="),
        (["hunter2"], b"a hunter2 b hunter2\nhunter", b"a *** b ***\nhunter"),
        (["abcdef", "defghi"], b"<abcdefghi>", b"<***>"),
        (["abcd", "abcdefgh"], b"abcdefg abcdefgh", b"***efg ***"),
        (["bcde", "abcdefgh"], b"abcdef", b"a***f"),
        (["abab"], b"abababa", b"***a"),
        (["token\n"], b"token token\nnext", b"*** ***\nnext"),
        ([KEY], f"<{KEY}>".encode(), b"<***\n***\n***\n***\n***\n>"),
        ([KEY], b"2: MIIEvQIBADANBgkqhkiG9w0B\r\nx=1", b"2: ***\r\nx=1"),
        (['{\n  "key": "value"\n}'], b'{ "key": "value" }', b"{ *** }"),
        (["caf\udce9"], b"caf\xe9!", b"***!"),
    ],
)
def test_examples(secrets, text, expected):
    masker = Masker(secrets)
    assert masker.mask(text) == expected
    assert {streamed(masker, text, size) for size in range(1, len(text) + 1)} == {expected}


def test_only_what_could_begin_a_secret_is_held_back():
    masker = Masker(["hunter2-and-a-long-tail"])
    assert masker.feed(b"plain text\n") == b"plain text\n"
    assert masker.feed(b"the hun") == b"the "
    assert masker.mask(b"ter2") == b"ter2"
    assert masker.feed(b"ter2-and-a-long-t") == b""
    assert masker.feed(b"rip!") == b"hunter2-and-a-long-trip!"
    assert masker.feed(b"hunter2-and-a-long-tail") == b"***"
    assert masker.flush() == b""


@pytest.mark.parametrize("secret", [AWKWARD, KEY + AWKWARD])
@pytest.mark.parametrize(
    "spell",
    [
        quote,
        quote_plus,
        lambda text: quote(text, safe=""),
        json.dumps,
        lambda text: json.dumps(text, ensure_ascii=False),
        escape,
        html.escape,
        shlex.quote,
        lambda text: base64.b64encode(text.encode()).decode(),
        lambda text: base64.urlsafe_b64encode(text.encode()).decode(),
    ],
)
def test_escaped_spellings(secret, spell):
    assert set(Masker([secret]).mask(spell(secret).encode())) <= set(b"*'\"\n")


@pytest.mark.parametrize("secret", [AWKWARD, KEY + AWKWARD, "#a\tb\x1bc\x01d"])
@pytest.mark.parametrize("script", ['set -x; : "$S"', 'printf %q "$S"', "declare -p S", 'echo "$S" | base64'])
def test_what_a_shell_prints(secret, script):
    env = {"S": secret, "LC_ALL": "C.UTF-8"}
    done = subprocess.run(["bash", "--norc", "-c", script], env=env, capture_output=True, check=True)
    masked = Masker([secret]).mask(done.stdout + done.stderr)
    assert re.fullmatch(rb"(\+ : |declare -x S=)?[*$'\"\n]+", masked), masked


@pytest.mark.parametrize("encode", [base64.b64encode, base64.encodebytes])
def test_base64_at_any_offset(encode):
    secret = random.Random(0).randbytes(50).hex()
    masker = Masker([secret])
    for offset in range(60):
        text = encode(b"u" * offset + secret.encode() + b"@host")
        masked = masker.mask(text)
        shown = len(re.sub(rb"[*\n]", b"", masked))
        assert shown <= len(text.replace(b"\n", b"")) - len(secret) * 4 // 3 + 3
        assert masked.count(b"\n") == text.count(b"\n")


def test_it_agrees_with_a_plain_search():
    chance = random.Random(0)
    for _ in range(150):
        secrets = ["".join(chance.choices("aab\n", k=chance.choice((4, 7, 8, 15, 16, 30)))) for _ in range(3)]
        pieces = [secret[: chance.choice((3, 14, 20, None))] for secret in chance.choices([*secrets, "b", "."], k=10)]
        text = "".join(pieces).encode()
        marked = bytearray(text)
        for pattern in set().union(*map(spellings, secrets)):
            for at in range(len(text)) if pattern in text else ():
                if text.startswith(pattern, at):
                    marked[at : at + len(pattern)] = re.sub(rb".", b"#", pattern)
        expected = re.sub(rb"#+", b"***", marked)
        masker = Masker(secrets)
        for size in (1, chance.randint(2, 40), 1000):
            assert streamed(masker, text, size) == expected, (secrets, text, size)


@pytest.mark.parametrize("encode", [base64.b64encode, base64.encodebytes])
def test_the_largest_secret(encode):
    secret = encode(random.Random(0).randbytes(36 * 1024))[: 48 * 1024].strip()
    masker = Masker([secret.decode()])
    for text in (secret, base64.encodebytes(secret).strip()):
        expected = b"." * 50_000 + re.sub(rb".+", b"***", text) + b"."
        assert streamed(masker, b"." * 50_000 + text + b".", 4099) == expected


def test_an_endless_match_is_not_kept_in_memory():
    masker = Masker(["x" * 999 + "yx"])
    assert masker.feed((b"x" * 999 + b"y") * 2) == b"***"
    tracemalloc.start()
    try:
        assert not any(masker.feed(b"x" * 999 + b"y") for _ in range(10))
        before = tracemalloc.get_traced_memory()[0]
        assert not any(masker.feed(b"x" * 999 + b"y") for _ in range(30))
        assert tracemalloc.get_traced_memory()[0] - before < 5000
    finally:
        tracemalloc.stop()
