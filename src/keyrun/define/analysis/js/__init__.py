"""npm, pnpm, Yarn and Bun packages. `rules` answers the rule library's questions."""
