"""Inputs for a parser: samples with random edits, their words in any order, and any text."""

import ast
import os
import random
import re
import textwrap
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

ROUNDS = int(os.environ.get("KEYRUN_FUZZ_ROUNDS", "0"))
"""How many times the usual number of inputs to try, with fresh seeds."""

_TESTS = Path(__file__).parents[1]
_WORD = re.compile(r"\w+|\s+|.", re.DOTALL)
_VALUE = re.compile(r'"[^"\n]*"|\'[^\'\n]*\'|\[[^][]*\]|\{[^{}]*\}|(?<=[:=] )[^\n,]+|\d+')
_VALUES = ['""', "[]", "{}", "[[]]", "[1]", "[{}]", "1", "-1", "1.5", "1e999", "null", "true", "NaN", "2020-01-01"]
_VALUES += ['"\\ud800"', '"\\u0000"', '"."', '".."', '"/"', '"*"', '"["', '"é"', '{"a": 1}', "{a = 1}", "&a [*a]"]
_ODD = [*"\0\t\n\r\x0b\x1b\x85\u2028\ufeff\udcff²٣éİß\\\"'`$#%&*()[]{}<>|/:;=@!?,.+-~^ ", "\r\n", "..", "${{", "}}"]
_ODD += ["9" * 5000, "[" * 2000, "(" * 2000, "{" * 2000, "a/" * 2000, "\\\n", "\\x", "\\u", "%ff", "&#x110000;"]


def fuzzed(samples, *found, inputs=60):
    """Gives the test text, or bytes if its parameter is `data`. `found` are inputs that once broke the parser."""
    samples = list(samples)
    assert samples

    def decorate(test):
        (parameter,) = test.__code__.co_varnames[: test.__code__.co_argcount]
        as_given = as_bytes if parameter == "data" else as_text
        edits = st.lists(st.integers(0, 2**32), min_size=1, max_size=5)
        mutants = st.builds(edited, st.sampled_from(samples), edits)
        words = sorted({word for sample in samples for word in _WORD.findall(sample)}) + _ODD
        soup = st.lists(st.sampled_from(words), max_size=20).map("".join)
        texts = st.sampled_from([mutants] * 8 + [soup, st.text()]).flatmap(lambda strategy: strategy)
        checked = given(**{parameter: texts.map(as_given)})(test)
        for each in found:
            checked = example(**{parameter: as_given(each)})(checked)
        checked.samples = samples
        return pytest.mark.faults(bounded(inputs)(checked))

    return decorate


def bounded(inputs):
    options = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    return settings(max_examples=inputs * (ROUNDS or 1), derandomize=not ROUNDS, **options)


def edited(text, seeds):
    for chance in map(random.Random, seeds):
        pattern = chance.choice([_WORD, _WORD, _VALUE, re.compile(r".*\n?")])
        spans = [match.span() for match in pattern.finditer(text)] or [(0, 0)]
        (start, end), other = chance.choice(spans), slice(*chance.choice(spans))
        own, odd = text[start:end], chance.choice(_VALUES if pattern is _VALUE else _ODD)
        put = chance.choice(["", odd, odd, odd + own, own + odd, text[other], own + text[other], own * 3, None])
        text = text[:start] if put is None else text[:start] + put + text[end:]
    return text


def as_bytes(text):
    return text.encode(errors="surrogateescape")


def as_text(text):
    return as_bytes(text).decode(errors="replace")


def written_in(test_file, pattern):
    """Another test's texts that hold the pattern. Many are what real tools printed."""
    nodes = ast.walk(ast.parse((_TESTS / test_file).read_text()))
    values = (node.value for node in nodes if isinstance(node, ast.Constant))
    texts = (each.decode(errors="surrogateescape") if isinstance(each, bytes) else each for each in values)
    wanted = (each for each in texts if isinstance(each, str) and len(each) < 5000 and re.search(pattern, each))
    return sorted({textwrap.dedent(each).lstrip("\n") for each in wanted})


def sample(name):
    return (_TESTS / "fuzz/samples" / name).read_text()


def files_in(text):
    """Each starts with a line: -- PATH --"""
    parts = re.split(r"(?m)^-- (\S+) --\n", text)
    return dict(zip(parts[1::2], parts[2::2], strict=True))
