"""What a gateway and its server agree on."""

ROUTES = "/cache/keyrun/"
ENTRY, TIER, PROGRESS, HEADERS = "x-keyrun-entry", "x-keyrun-tier", "x-keyrun-progress", "x-keyrun-headers"
PATIENCE_S = 0.7
"""After this long the server answers 202, and is asked again. So silence always means an outage."""
MAX_KEYS, MAX_RESTORES, PURGED_PAGE = 1000, 1000, 5000
DOWNLOAD_PROTOCOLS = ("go", "image", "npm", "pypi")


def download_key(upstream: str, path: str) -> str:
    """Another upstream may have other bytes under one name."""
    return f"{upstream} {path}"
