"""Sums of Kronecker products, and their Ky Fan certificates."""
