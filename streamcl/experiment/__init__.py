"""Feeding a stream to a learner, and measuring it."""
