"""What a learner finds out from its own predictions on samples that it has yet to learn."""
