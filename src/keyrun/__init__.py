"""keyrun. Its Python modules are internal: the command line and its JSON are the interface."""
