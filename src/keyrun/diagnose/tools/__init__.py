"""Readers of tools' plain output, one file for each family."""
