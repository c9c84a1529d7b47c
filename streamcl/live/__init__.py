"""Learning from a live source: one writer, its queue, its checkpoints and its metrics."""
