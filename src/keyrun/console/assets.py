"""The style sheet, the script and the icon. Their addresses change with their bytes, so a browser may keep them."""

from functools import cache
from importlib.resources import files

from fastapi import APIRouter, HTTPException
from starlette.responses import Response

from keyrun.model.ids import digest_of

_TYPES = {"console.css": "text/css", "console.js": "text/javascript", "icon.svg": "image/svg+xml"}

router = APIRouter()


@cache
def address(name: str) -> str:
    return f"static/{name}?v={digest_of(_read(name))[:12]}"


@router.get("/static/{name}")
async def asset(name: str) -> Response:
    if name not in _TYPES:
        raise HTTPException(404)
    return Response(_read(name), headers={"Cache-Control": "max-age=31536000, immutable"}, media_type=_TYPES[name])


@cache
def _read(name: str) -> bytes:
    return files("keyrun.console").joinpath("static", name).read_bytes()
