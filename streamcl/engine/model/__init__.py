"""The network, its copies and its optimizer."""
