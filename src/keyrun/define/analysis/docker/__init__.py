"""Dockerfiles. `rules` answers the rule library's questions."""
