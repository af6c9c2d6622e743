"""The cache as a server keeps it."""
