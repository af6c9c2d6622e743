"""Running one command in isolation, within limits."""
