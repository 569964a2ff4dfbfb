"""The clip between proofs: subspace iteration on the top singular values, and a low-rank correction."""
