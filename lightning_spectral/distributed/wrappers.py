"""The model inside a user's parallel wrappers, and the process group that trains it."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from lightning_spectral.distributed.executor import Executor
from lightning_spectral.layers.shards import is_sharded, reshard


def unwrap_model(model: nn.Module) -> nn.Module:
    """``model`` without the wrappers of DDP, Fabric and ``torch.compile``, so that layers keep their own names."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, not a {type(model).__name__}.")
    if isinstance(model, DistributedDataParallel | DataParallel) or type(model).__name__ == "_FabricModule":
        return unwrap_model(model.module)  # type: ignore[arg-type]
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else unwrap_model(compiled)


def create_executor(model: nn.Module, group: dist.ProcessGroup | None) -> Executor:
    """An executor on ``group``. The default is that of the DDP wrapper or the device mesh, or else no group."""
    reshard(model)
    meshes = {parameter.device_mesh for parameter in model.parameters() if is_sharded(parameter)}  # type: ignore[attr-defined]
    mesh = max(meshes, key=lambda mesh: mesh.size(), default=None)
    if group is None and mesh is not None:
        group = mesh.get_group() if mesh.ndim == 1 else dist.group.WORLD
    if group is None:
        group = next((x.process_group for x in model.modules() if isinstance(x, DistributedDataParallel)), None)
    if mesh is not None:
        mesh_ranks, group_ranks = sorted(mesh.mesh.flatten().tolist()), dist.get_process_group_ranks(group)
        if not set(mesh_ranks) <= set(group_ranks) or (mesh.ndim > 1 and len(group_ranks) > len(mesh_ranks)):
            raise ValueError(f"The model is sharded over the ranks {mesh_ranks}. Pass their group as `process_group`.")
    return Executor(next(model.parameters(), torch.empty(0)).device, group)
