"""Lanes, budgets and prices: who gets a machine next. No I/O."""
