"""Finding and selecting the layers of a model, and stacking those of equal shape into buckets."""
