"""`streamcl serve`: a runner behind HTTP, with a journal of all that it acknowledged."""
