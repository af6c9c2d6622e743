"""One file for each protocol, which ends with its `PROTOCOLS`. `cache.catalog` finds them.

Each knows only `Cache`, so it serves a server and a gateway alike."""
