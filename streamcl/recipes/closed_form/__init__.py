"""Classifiers that are solved from sums of frozen features, without gradients."""
