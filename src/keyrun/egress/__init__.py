"""The dependency proxy: the only network that a declared task has."""
