"""Claims work from a server and executes it. It speaks only HTTP."""
