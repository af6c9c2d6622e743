"""Tokens, roles, secrets and the audit log."""
