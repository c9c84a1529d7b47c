"""The default's whole path on features, compiled for a CPU. `path.py` is its one interface."""
