"""Frozen values and the error family. No I/O."""
