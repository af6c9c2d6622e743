"""From a verified commit to a digest in an environment's repository."""
