"""Anytime evaluation."""
