"""A client for each forge, and their webhooks."""
