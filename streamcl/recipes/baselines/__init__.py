"""Replay baselines, one file for each paper. docs/methods/baselines.md lists departures."""
