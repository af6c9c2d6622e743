"""Blobs, trees, results and run history."""
