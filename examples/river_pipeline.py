"""A River pipeline, scored with labels that come 50 samples late."""

from river import compose, datasets, evaluate, metrics

import streamcl

model = compose.Discard("region-centroid-col") | streamcl.RiverClassifier(seed=1)
print(evaluate.progressive_val_score(datasets.ImageSegments(), model, metrics.Accuracy(), delay=50))
