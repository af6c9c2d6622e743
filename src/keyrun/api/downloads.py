"""What a task wrote is only ever sent as a download: as a page, its script would act for whoever opened it."""

import re
from urllib.parse import quote

from starlette.responses import Response, StreamingResponse

from keyrun.api.routing import BYTES
from keyrun.local.downloads import Download


def attachment(download: Download) -> Response:
    name = re.sub(r"[^\w.+#@ -]", "_", download.name)[-200:]
    headers = {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(name)}",
        "Content-Security-Policy": "default-src 'none'; sandbox",
        "X-Content-Type-Options": "nosniff",
    }
    return StreamingResponse(download.chunks, headers=headers, media_type=BYTES)
