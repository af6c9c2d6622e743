"""Python projects. `rules` answers the rule library's questions."""
