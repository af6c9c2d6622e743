"""Moving from GitHub Actions. Workflows are read here, once: the engine knows nothing of them."""
