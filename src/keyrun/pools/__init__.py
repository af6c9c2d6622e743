"""One-job runners for other CI systems. `host` runs on the machines, and the rest on the server."""
