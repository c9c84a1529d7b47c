"""The public learner, the session behind it, and its files."""
