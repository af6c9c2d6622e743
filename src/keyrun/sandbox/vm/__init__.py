"""The sandbox on microVMs: a kernel of its own for each task."""
