"""Kernel ridge regression on frozen features: a linear trend, and a local fit of what it leaves."""
