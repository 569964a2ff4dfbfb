"""Reading formats 1 and 2, which stored the state of each bucket under ``memories``."""

from collections.abc import Mapping
from typing import Any

from lightning_spectral.control.bucket_state import BucketState
from lightning_spectral.control.subspace_clip.state import ClipState, Subspace


def migrate_to_format_3(stored: Mapping[str, Any]) -> dict[str, Any]:
    layers: dict[str, Any] = {}
    # Where a layer is in several buckets, the one that has run furthest comes last and wins.
    for key, entries in sorted(stored["memories"].items(), key=lambda item: item[1]["draws"]):
        state = _read_bucket(entries)
        # Format 1 had another layout for the clip, which finds its subspaces again in the first step.
        if stored["version"] == 2 and "snapshot" in entries:
            subspace = Subspace(*(entries[name] for name in ("bases", "sketches") if name in entries))
            state.clip = ClipState(entries["tops"], entries["crowds"], entries["moved"], subspace, entries["snapshot"])
        layers |= {name: vars(row) for name, row in state.split(key.removeprefix(f"{state.names} ")).items()}
    defaults: dict[str, Any] = {"steps": 0, "trained": {}, "unproven": []}
    return defaults | {name: value for name, value in stored.items() if name != "memories"} | {"layers": layers}


def _read_bucket(entries: Mapping[str, Any]) -> BucketState:
    names = entries["names"]
    order, *is_measured = entries.get("looseness_of", [None, *[False] * len(names)])
    looseness = [{order: entries["looseness"][index].item()} if flag else {} for index, flag in enumerate(is_measured)]
    # A matrix kept its Ky Fan basis at the top level, and a convolution one under the index of each chunk.
    chunks = {0: entries} | {int(name): chunk for name, chunk in entries.items() if name.isdigit()}
    bases = {index: chunk["basis"] for index, chunk in chunks.items() if "basis" in chunk}
    return BucketState(names, looseness, entries["draws"], entries.get("moments"), ky_fan_bases=bases)
