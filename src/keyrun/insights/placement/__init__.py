"""Where GitHub Actions' jobs run, and what a change of one variable would do to that."""
