"""One update: its passes, its price, and the quicker ways to run it."""
