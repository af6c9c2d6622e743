"""Telling whoever can mend something, and nobody else."""
