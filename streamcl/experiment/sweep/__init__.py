"""Studies: many runs, tuned and then measured, in local processes or on Ray."""
