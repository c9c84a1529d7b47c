"""Quick readers of the recent past, and how they are weighed against the network."""
