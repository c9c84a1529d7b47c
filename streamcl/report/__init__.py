"""One page, with tables and figures, from a folder of results."""
