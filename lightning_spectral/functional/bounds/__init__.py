"""Proven bounds on the norms of matrices and convolutions."""
