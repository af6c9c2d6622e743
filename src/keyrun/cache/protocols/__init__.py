"""One file for each protocol. Each knows only `Cache`, so it serves a server and a gateway alike."""
