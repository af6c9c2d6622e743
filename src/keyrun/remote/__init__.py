"""Talking to a keyrun server."""
