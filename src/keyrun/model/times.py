"""Moments, in seconds since 1970."""

from datetime import UTC, datetime

HOUR_S = 3600
DAY_S = 24 * HOUR_S


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
