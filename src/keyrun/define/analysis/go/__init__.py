"""Go modules and packages. `rules` answers the rule library's questions."""
