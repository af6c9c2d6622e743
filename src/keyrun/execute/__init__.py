"""Turning one manifest into a signed result."""
