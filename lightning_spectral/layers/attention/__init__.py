"""Finding a model's attention layers, and measuring and scaling their heads."""
