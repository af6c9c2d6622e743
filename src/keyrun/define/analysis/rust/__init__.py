"""Cargo workspaces. `rules` answers the rule library's questions."""
