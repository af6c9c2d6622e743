"""A forge's JSON, as small values: page by page, and remembered under ETags."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import httpx

from keyrun.forge import fields
from keyrun.forge.credentials import Credentials
from keyrun.forge.http import Answer, Connection, Refused

T = TypeVar("T")
MAX_PAGES = 1000
MAX_REMEMBERED = 256


class _Remembered(NamedTuple):
    etag: str
    value: object
    next_link: str | None


class Api:
    """Safe to share between threads.

    `needs` is the permission that a call takes, for the hint. `read` turns the JSON into a small value, which
    is what is remembered under the ETag. So it must depend on nothing else, and one path must have one reader.
    """

    def __init__(self, url: str, credentials: Credentials, timeout_s: float = 20, scheme: str = "Bearer") -> None:
        self.connection = Connection(url, credentials, timeout_s, scheme)
        self._remembered: OrderedDict[httpx.URL, _Remembered] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, path: str, read: Callable[[object], T], *, needs: str) -> T:
        return self._get(self.connection.url_of(path), read, needs)[0]

    def find(self, path: str, read: Callable[[object], T], *, needs: str) -> T | None:
        try:
            return self.get(path, read, needs=needs)
        except Refused as refusal:
            if refusal.status != 404:
                raise
            return None

    def if_changed(self, path: str, etag: str, read: Callable[[object], T], *, needs: str) -> tuple[T, str] | None:
        """With its new ETag, for a caller that remembers by itself, or not at all."""
        answer = self.connection.call(
            "GET", self.connection.url_of(path), None, {"if-none-match": etag} if etag else {}, needs
        )
        etag = answer.headers.get("etag", "")
        return None if answer.status == 304 else (self._read(answer, read), etag if etag.isascii() else "")

    def pages(self, path: str, read: Callable[[object], T], *, needs: str, within: str | None = None) -> list[T]:
        """`within` is the field that holds the list, if a page is an object."""
        items: list[T] = []
        url, seen = self.connection.url_of(path), set[httpx.URL]()
        while url not in seen and len(seen) < MAX_PAGES:
            seen.add(url)
            page, link = self._get(url, partial(_read_page, read, within), needs, is_page=True)
            items += page
            if link is None:
                return items
            # Only the link's query is used. Behind a proxy, a forge names an origin other than the one we call.
            try:
                url = url.copy_with(query=httpx.URL(link).query)
            except (httpx.InvalidURL, ValueError):
                raise self.connection.malformed("its link to the next page is not a URL") from None
        raise self.connection.malformed("its pages do not end")

    def numbered_pages(
        self, path: str, read: Callable[[object], T], *, needs: str, within: str | None = None
    ) -> list[T]:
        """For a list that only some versions link to its next page. `path` has a query already."""
        items: list[T] = []
        for number in range(1, MAX_PAGES):
            if not (page := self.get(f"{path}&page={number}", partial(_read_page, read, within), needs=needs)):
                return items
            items += page
        raise self.connection.malformed("its pages do not end")

    def write(self, method: str, path: str, body: Mapping[str, Any] | None, *, needs: str) -> None:
        self.connection.call(method, self.connection.url_of(path), body, {}, needs)

    def create(
        self,
        path: str,
        body: Mapping[str, Any] | None,
        read: Callable[[object], T],
        *,
        needs: str,
        method: str = "POST",
    ) -> T:
        return self._read(self.connection.call(method, self.connection.url_of(path), body, {}, needs), read)

    def close(self) -> None:
        self.connection.close()

    def _get(
        self, url: httpx.URL, read: Callable[[object], T], needs: str, is_page: bool = False
    ) -> tuple[T, str | None]:
        with self._lock:
            known = self._remembered.pop(url, None)
        try:
            answer = self.connection.call("GET", url, None, {"if-none-match": known.etag} if known else {}, needs)
            if known and answer.status == 304:
                return cast(T, known.value), known.next_link
            value, etag = self._read(answer, read), answer.headers.get("etag", "")
            # A full last page can gain a successor while its own ETag stays the same.
            may_grow = is_page and not answer.next_link and self._is_full(url, value)
            known = _Remembered(etag, value, answer.next_link) if etag.isascii() and etag and not may_grow else None
            return value, answer.next_link
        finally:
            with self._lock:
                if known:
                    self._remembered[url] = known
                if len(self._remembered) > MAX_REMEMBERED:
                    self._remembered.popitem(last=False)

    def _is_full(self, url: httpx.URL, page: object) -> bool:
        return isinstance(page, list) and str(len(page)) == url.params.get("per_page", url.params.get("limit"))

    def _read(self, answer: Answer, read: Callable[[object], T]) -> T:
        try:
            return read(fields.decode(answer.data))
        except fields.Malformed as error:
            raise self.connection.malformed(str(error)) from None


def _read_page(read: Callable[[object], T], within: str | None, body: object) -> list[T]:
    body = fields.required(body, within, list) if within else body
    if not isinstance(body, list):
        raise fields.Malformed("it is not a list")
    return [read(item) for item in body]
