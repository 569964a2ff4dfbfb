"""A device that behaves as Apple's MPS does, simulated on the CPU.

It rejects float64, operands on another device and CPU generators, and its ``data_ptr()`` is 0, as on XLA.
Registering it changes torch for the whole process, so call ``register_device`` in a subprocess only.
"""

import types

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "simulated"
aten = torch.ops.aten


class SimulatedTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        if values.dtype in (torch.float64, torch.complex128):
            raise TypeError(
                "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64."
            )
        geometry = values.shape, values.stride(), values.storage_offset()
        wrapper = torch.Tensor._make_wrapper_subclass(cls, *geometry, dtype=values.dtype, device=f"{NAME}:0")
        wrapper.values_on_cpu = values
        return wrapper

    def __repr__(self):
        return f"SimulatedTensor({self.values_on_cpu})"

    def __reduce_ex__(self, protocol):
        return self.values_on_cpu.__reduce_ex__(protocol)

    def tolist(self):
        return self.values_on_cpu.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run_on_cpu(func, *args, **kwargs or {})


def run_on_cpu(func, *args, **kwargs):
    leaves = tree_leaves((args, kwargs))
    if any(isinstance(leaf, torch.Generator) for leaf in leaves):
        raise RuntimeError(f"{func}: Expected a '{NAME}' device type for generator but found 'cpu'")
    operands = args[:1] if func in (aten.index.Tensor, aten._to_copy.default) else leaves
    on_cpu = [x for x in operands if isinstance(x, torch.Tensor) and not isinstance(x, SimulatedTensor) and x.ndim]
    if on_cpu and func is not aten.copy_.default:
        raise RuntimeError(f"{func}: Expected all tensors to be on the same device, but found {NAME}:0 and cpu")
    is_on_device = kwargs.get("device") is None or kwargs["device"].type == NAME
    if is_on_device and "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    inner_args, inner_kwargs = tree_map_only(SimulatedTensor, lambda x: x.values_on_cpu, (args, kwargs))
    result = func(*inner_args, **inner_kwargs)
    if func._schema.is_mutable:
        written = {id(getattr(x, "values_on_cpu", x)): x for x in leaves if isinstance(x, torch.Tensor)}
        for x in written.values():
            if isinstance(x, SimulatedTensor) and x.shape != x.values_on_cpu.shape:
                with torch.utils._mode_utils.no_dispatch():
                    x.data = SimulatedTensor(x.values_on_cpu)
    else:
        written = {}

    def wrap(value):
        if id(value) in written:
            return written[id(value)]
        return SimulatedTensor(value) if is_on_device and isinstance(value, torch.Tensor) else value

    return tree_map(wrap, result)


class Backend(_DummyBackendModule, types.ModuleType):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        pass


class SimulatedAccelerator(CPUAccelerator):
    def setup_device(self, device):
        pass

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device(NAME, 0)]


def swap_tensors(first, second):
    """``torch.utils.swap_tensors``, but also for a parameter that a finished autograd graph still refers to."""
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__
    torch._C._swap_tensor_impl(first, second)


def register_device():
    if hasattr(torch, NAME):
        return
    _setup_privateuseone_for_python_backend(NAME, Backend(NAME))
    # Module.to keeps each parameter's identity on a real device.
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.utils.swap_tensors = swap_tensors
    Backend.library = library = torch.library.Library("aten", "IMPL")
    factories = aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step, aten.eye.m
    for factory in (*factories, aten.arange.default, aten.arange.start, aten.eye.default):
        library.impl(factory, lambda *args, _func=factory, **kwargs: run_on_cpu(_func, *args, **kwargs), "PrivateUse1")
    library.impl(
        "_copy_from", lambda source, target, _=False: run_on_cpu(aten.copy_.default, target, source), "PrivateUse1"
    )
