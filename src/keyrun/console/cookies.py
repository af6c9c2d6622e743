"""Cookies that no script can read, and that no other site's form sends."""

from starlette.requests import Request
from starlette.responses import Response


class Cookie:
    def __init__(self, request: Request, purpose: str, *, is_secure: bool) -> None:
        # The prefix keeps other hosts of the domain from setting it. Browsers do not keep ports apart, so names must.
        self._name = f"__Host-keyrun-{purpose}" if is_secure else f"keyrun-{purpose}-{request.scope['server'][1]}"
        self._is_secure = is_secure
        self.value = request.cookies.get(self._name, "")

    def set(self, response: Response, value: str, seconds: float | None) -> Response:
        age = None if seconds is None else int(seconds)
        response.set_cookie(self._name, value, age, secure=self._is_secure, httponly=True, samesite="lax")
        return response

    def clear(self, response: Response) -> Response:
        return self.set(response, "", 0)
