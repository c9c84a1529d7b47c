"""Budgets, and the ledger that enforces them."""
