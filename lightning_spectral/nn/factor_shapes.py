"""How a layer's two sizes are split between its Kronecker factors."""

import math
from collections.abc import Sequence
from itertools import product

FactorShapes = tuple[tuple[int, int], tuple[int, int]]


def choose_factor_shapes(in_features: int, out_features: int) -> FactorShapes:
    """``((p, q), (r, s))`` with the fewest parameters, then the highest rank, then the fewest operations.

    A checkpoint loads only into the shapes that it was saved with, so this rule must never change.
    """

    def compute_cost(shapes: FactorShapes) -> tuple[int, int, int]:
        (p, q), (r, s) = shapes
        return p * q + r * s, -min(p, q) * min(r, s), q * r * (s + p)

    splits = product(_find_divisors(out_features), _find_divisors(in_features))
    return min((((p, q), (out_features // p, in_features // q)) for p, q in splits), key=compute_cost)


def parse_factor_shapes(shapes: Sequence[Sequence[int]], in_features: int, out_features: int) -> FactorShapes:
    """``shapes`` as tuples, if they multiply to the layer's sizes."""
    match shapes:
        case [[int(p), int(q)], [int(r), int(s)]] if min(p, q) > 0 and (p * r, q * s) == (out_features, in_features):
            return (p, q), (r, s)
    raise ValueError(
        f"`factor_shapes` must be ((p, q), (r, s)) with p * r = {out_features} outputs and q * s = {in_features} "
        f"inputs, such as {choose_factor_shapes(in_features, out_features)}, but is {shapes!r}."
    )


def get_shape_warning(shapes: FactorShapes, summands: int) -> str | None:
    """A warning if a layer with these ``shapes`` saves no parameters or cannot reach full rank."""
    (p, q), (r, s) = shapes
    weight_count, dense_count = summands * (p * q + r * s), p * q * r * s
    layer = f"A {q * s}-to-{p * r} Kronecker layer with {summands} summand(s) of {p}x{q} and {r}x{s} factors"
    if weight_count >= dense_count:
        return (
            f"{layer} saves nothing: it has {weight_count} weights, and a dense one {dense_count}. "
            "Keep it dense, or use fewer summands."
        )
    if (rank := summands * min(p, q) * min(r, s)) < min(p * r, q * s):
        return (
            f"{layer} has rank at most {rank}, where a dense one has {min(p * r, q * s)}. "
            "Use more summands, other `factor_shapes`, or sizes with more divisors."
        )
    return None


def _find_divisors(n: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(n) + 1) if n % d == 0]
    return sorted({*small, *(n // d for d in small)})
