"""Upstreams and credentials, from the clients' own settings on this machine and never from a repository."""
