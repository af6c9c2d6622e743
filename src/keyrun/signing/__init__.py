"""The host's signing key, and signed statements."""
