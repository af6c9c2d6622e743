"""Python's simple index pages, as HTML and as JSON: reading an upstream's and writing ours."""

import json
from collections.abc import Sequence
from html import escape
from html.parser import HTMLParser
from typing import Any
from urllib.parse import quote, urldefrag, urljoin

from packaging.utils import parse_sdist_filename, parse_wheel_filename

from keyrun.egress.lockfiles.python import file_name
from keyrun.egress.messages import Reply, json_page, page
from keyrun.egress.upstream import Page

JSON = "application/vnd.pypi.simple.v1+json"
ACCEPT = f"{JSON}, application/vnd.pypi.simple.v1+html;q=0.2, text/html;q=0.1"

Entry = dict[str, Any]
"""One file, as the JSON form has it."""

_KEPT = ("filename", "hashes", "requires-python", "yanked", "core-metadata", "size", "upload-time")


def read(source: Page) -> tuple[str, list[Entry]]:
    """Returns the address that the entries' own are relative to, and the entries."""
    if "json" in source.content_type:
        return source.url, [
            {"core-metadata": entry.get("dist-info-metadata"), **entry} for entry in json.loads(source.data)["files"]
        ]
    links = _Links(source.url)
    links.feed(source.data.decode())
    return links.base, links.entries


def name_and_version(filename: str) -> tuple[str, str]:
    """Empty for a file that installers would not take."""
    try:
        name, version = (parse_wheel_filename if filename.endswith(".whl") else parse_sdist_filename)(filename)[:2]
    except ValueError:
        return "", ""
    return name, str(version)


def write(base: str, name: str, entries: Sequence[Entry], accept: str) -> Reply:
    files = [_public(base, name, entry) for entry in entries]
    if JSON in accept:
        versions = list(dict.fromkeys(filter(None, (name_and_version(file["filename"])[1] for file in files))))
        meta = {"api-version": "1.1" if all("size" in file for file in files) else "1.0"}
        return json_page({"meta": meta, "name": name, "versions": versions, "files": files}, JSON)
    return page(f"<!DOCTYPE html>\n<html><body>\n{''.join(map(_anchor, files))}</body></html>\n".encode(), "text/html")


def write_release(base: str, name: str, version: str, entries: Sequence[Entry]) -> Reply:
    """The older JSON API, as far as Poetry needs it. Given no requirements, it reads them from the files."""
    files = [_public(base, name, entry) for entry in entries]
    urls = [
        {
            "filename": file["filename"],
            "url": file["url"],
            "digests": file["hashes"],
            "packagetype": "bdist_wheel" if file["filename"].endswith(".whl") else "sdist",
            "requires_python": file.get("requires-python"),
            "size": file.get("size"),
            "upload_time_iso_8601": file.get("upload-time"),
            "yanked": bool(file.get("yanked")),
            "yanked_reason": None,
        }
        for file in files
    ]
    info = {"name": name, "version": version, "summary": "", "requires_dist": None, "yanked_reason": None}
    info_of_files = {"requires_python": urls[0]["requires_python"], "yanked": all(url["yanked"] for url in urls)}
    return json_page({"info": info | info_of_files, "urls": urls})


def _public(base: str, name: str, entry: Entry) -> Entry:
    url = f"{base}/pypi/files/{name}/{quote(entry['filename'])}"
    return {"hashes": {}, **{field: entry[field] for field in _KEPT if entry.get(field)}, "url": url}


def _anchor(file: Entry) -> str:
    attributes = {"href": file["url"] + "".join(f"#{text}" for text in _labelled(file["hashes"]))}
    for field in ("requires-python", "upload-time", "yanked"):
        if field in file:
            attributes[f"data-{field}"] = "" if file[field] is True else file[field]
    if metadata := file.get("core-metadata"):
        attributes["data-core-metadata"] = "true" if metadata is True else _labelled(metadata)[0]
    listed = " ".join(f'{name}="{escape(value)}"' for name, value in attributes.items())
    return f"<a {listed}>{escape(file['filename'])}</a><br>\n"


def _labelled(hashes: dict[str, str]) -> list[str]:
    return [f"{name}={hashes[name]}" for name in sorted(hashes, key=lambda name: name != "sha256")[:1]]


def _hashes(text: str) -> dict[str, str]:
    name, _, value = text.partition("=")
    return {name: value} if value else {}


class _Links(HTMLParser):
    def __init__(self, url: str) -> None:
        super().__init__()
        self.base = url
        self.entries: list[Entry] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        found = {name: value or "" for name, value in attrs}
        if tag == "base":
            self.base = urljoin(self.base, found.get("href", ""))
        elif tag == "a" and "href" in found:
            url, fragment = urldefrag(found["href"])
            entry: Entry = {"filename": file_name(url), "url": url, "hashes": _hashes(fragment)}
            entry |= {field: found.get(f"data-{field}") for field in ("requires-python", "upload-time")}
            entry["yanked"] = found.get("data-yanked") or "data-yanked" in found
            metadata = found.get("data-core-metadata") or found.get("data-dist-info-metadata", "")
            entry["core-metadata"] = _hashes(metadata) or metadata == "true"
            self.entries.append(entry)
