"""Bringing matrices under a norm of 1 with matrix products alone: fixed shapes and no host reads."""
