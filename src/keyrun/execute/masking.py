"""Keeping secrets out of a log as it streams. This stops accidents, not a task that means to leak one."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal

from keyrun.execute.spellings import spellings

_STARS = b"***"
_WITHIN_LINE = re.compile(rb"[^\r\n]+")

_WORDS: dict[int, Literal["Q", "I"]] = {8: "Q", 4: "I"}
"""By size, for `memoryview.cast`."""
_HEAD = 15
"""Wherever this many bytes lie in a text, they span one of its aligned 8-byte words."""
_BLOCK = 1 << 16

_Span = tuple[int, int]


class Masker:
    """Each run of bytes that belong to secrets becomes `***`. Line breaks stay, so line numbers do too.

    The output does not depend on how the input is cut into chunks.
    """

    def __init__(self, secrets: Iterable[str]) -> None:
        self._finder = _Finder({spelling for secret in secrets for spelling in spellings(secret)})
        self._stream = _Stream(self._finder)

    def feed(self, data: bytes) -> bytes:
        """Holds back only an end that could begin a secret."""
        return self._stream.feed(data)

    def flush(self) -> bytes:
        """Ends the stream. The next `feed` starts another."""
        ended, self._stream = self._stream, _Stream(self._finder)
        return ended.flush()

    def mask(self, data: bytes) -> bytes:
        """For a whole text. It leaves the stream alone."""
        stream = _Stream(self._finder)
        return stream.feed(data) + stream.flush()


class _Finder:
    """A key file has thousands of spellings, too many to search for one by one, and `re` tries them in turn.

    So a text's aligned words are first looked up in a table, which rules out nearly all at a cost that does not grow.
    """

    def __init__(self, patterns: Iterable[bytes]) -> None:
        self._by_head: dict[bytes, list[bytes]] = defaultdict(list)
        for pattern in patterns:
            self._by_head[pattern[:_HEAD]].append(pattern)
        self._beginnings = {head[:length] for head in self._by_head for length in range(1, len(head))}
        self._by_word: dict[int, dict[int, list[bytes]]] = {}
        self._short: list[bytes] = []
        for head in self._by_head:
            size = next((size for size in _WORDS if len(head) >= 2 * size - 1), 0)
            if not size:
                self._short.append(head)
            for at in range(size):
                word = int.from_bytes(head[at : at + size], sys.byteorder)
                self._by_word.setdefault(size, {}).setdefault(word, []).append(head)

    def find(self, text: bytes) -> tuple[list[_Span], int]:
        """Returns every match, in order, and where the first one starts that more text could complete."""
        spans, end, view = [], len(text), memoryview(text)
        undecided = next((at for at in range(max(0, end - _HEAD), end) if text[at:] in self._beginnings), end)
        for head in set(self._likely_heads(view)):
            at = -1
            while (at := text.find(head, at + 1)) >= 0:
                for pattern in self._by_head[head]:
                    if text.startswith(pattern, at):
                        spans.append((at, at + len(pattern)))
                    elif at < undecided and pattern.startswith(view[at:]):
                        undecided = at
        return sorted(spans), undecided

    def _likely_heads(self, text: memoryview) -> Iterator[bytes]:
        yield from self._short
        for size, heads in self._by_word.items():
            for word in heads.keys() & text[: len(text) - len(text) % size].cast(_WORDS[size]):
                yield from heads[word]


class _Stream:
    def __init__(self, finder: _Finder) -> None:
        self._finder = finder
        self._held = b""
        self._covered = 0
        """How many held bytes belong to a match that began before them."""
        self._in_stars = False

    def feed(self, data: bytes) -> bytes:
        parts = []
        for at in range(0, len(data), _BLOCK):
            self._held += data[at : at + _BLOCK]
            parts.append(self._release(*self._finder.find(self._held)))
        return b"".join(parts)

    def flush(self) -> bytes:
        return self._release(self._finder.find(self._held)[0], len(self._held))

    def _release(self, spans: list[_Span], limit: int) -> bytes:
        text, parts, done, reach = self._held, [], 0, 0
        for start, end in [(0, self._covered), *(span for span in spans if span[0] < limit)]:
            reach = max(reach, end)
            parts.append(self._show(text[done:start]))
            done = max(done, start)
            parts.append(self._hide(text[done : min(end, limit)]))
            done = max(done, min(end, limit))
        parts.append(self._show(text[done:limit]))
        self._held, self._covered = text[limit:], max(0, reach - limit)
        return b"".join(parts)

    def _show(self, text: bytes) -> bytes:
        if text:
            self._in_stars = False
        return text

    def _hide(self, text: bytes) -> bytes:
        if not text:
            return b""
        stars = _WITHIN_LINE.sub(_STARS, text)
        continues, self._in_stars = self._in_stars, stars.endswith(_STARS)
        return stars.removeprefix(_STARS) if continues else stars
