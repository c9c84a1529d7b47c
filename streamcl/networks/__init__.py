"""Backbones, heads and low-rank layers, and what their operators cost."""
