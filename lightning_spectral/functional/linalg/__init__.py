"""Products, Gram matrices, eigenvalue iterations and moments."""
