"""The one loop that spends a budget, and what it works with."""
