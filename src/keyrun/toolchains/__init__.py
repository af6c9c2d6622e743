"""Locks, conda-forge toolchains and root file systems."""
