"""Reading git repositories, with no checkout."""
