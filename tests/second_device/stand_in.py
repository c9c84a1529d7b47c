"""A strict second device for torch, "standin", whose tensors keep real values in host memory.

As CUDA does, it refuses host tensors and generators among an operator's operands, and `waits` lists
each time that the host would wait for it. It cannot show streams, graph capture or a GPU's missing
kernels. Importing it registers it for good, through torch's private calls, so it needs a process of
its own.
"""

import torch
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "standin"
_setup_privateuseone_for_python_backend(NAME)
torch.autograd.set_multithreading_enabled(False)

aten, CPU, DEVICE = torch.ops.aten, torch.device("cpu"), torch.device(NAME, 0)
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_POINT = aten.set_.source_Storage_storage_offset.redispatch
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_TAKE_HOST_SCALARS = (*_INDEXING, aten.fill_, aten.masked_fill_, aten.where, aten.floor_divide)
_READ_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
waits = []


def _on_host(tensor):
    storage, geometry = tensor.untyped_storage(), (tensor.shape, tensor.stride())
    memory = getattr(storage, "host", None)
    if memory is None:  # Pickling wraps the same address in a storage of its own.
        memory = torch._C._construct_storage_from_data_pointer(
            storage.data_ptr(), CPU, storage.nbytes()
        )
    return torch.empty(0, dtype=tensor.dtype, device=CPU).set_(
        memory, tensor.storage_offset(), *geometry
    )


def _on_device(host, tensor=None):
    """The same memory, as the device's."""
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), DEVICE, memory.nbytes()
    )
    storage.host = memory
    if tensor is None:
        tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    _POINT(_CPU_KERNEL, tensor, storage, host.storage_offset(), host.shape, host.stride())
    return tensor


def _mapped(function, value):
    if type(value) in (list, tuple):
        mapped = [_mapped(function, item) for item in value]
        return mapped if isinstance(value, list) else tuple(mapped)
    return function(value)


class _Kernel:
    """Checks an operator's operands as CUDA would, and runs the CPU's kernel on their memory."""

    def __init__(self, operator):
        self.operator, self.packet = operator, operator.overloadpacket
        self.names = [argument.name for argument in operator._schema.arguments]
        self.tensors = {a.name for a in operator._schema.arguments if str(a.type) == "Tensor"}
        self.written = {a.name for a in operator._schema.arguments if a.is_write}
        self.takes_scalars = (
            torch.Tag.pointwise in operator.tags or self.packet in _TAKE_HOST_SCALARS
        )
        self.reads = (
            bool(_READ_VALUES & {*operator.tags}) or self.packet is aten._linalg_check_errors
        )

    def __call__(self, *args, **kwargs):
        given = dict(zip(self.names, args, strict=False)) | kwargs
        self._note_waits(given)
        twins = {}  # from the id of a host tensor, to it and the caller's tensor

        def down(value):
            if not isinstance(value, Tensor):
                if type(value) is torch.Generator:
                    raise RuntimeError(f"{self.operator} needs a generator on {NAME}")
                return CPU if type(value) is torch.device else value
            if value.is_cpu:
                self._check_host_operand(name, value)
            host = value if value.is_cpu else _on_host(value)
            twins[id(host)] = host, value, name in self.written
            return host

        def up(value):
            if not isinstance(value, Tensor):
                return value
            return twins[id(value)][1] if id(value) in twins else _on_device(value)

        # A Python number in a tensor's place has to choose its overload again.
        wrapped = any(isinstance(given.get(name), int | float) for name in self.tensors)
        with torch._C._AutoDispatchBelowADInplaceOrView():
            for name, value in given.items():
                given[name] = _mapped(down, value)
            args = [given.pop(name) for name in self.names[: len(args)]]
            output = (self.packet if wrapped else self.operator)(*args, **given)
        for host, tensor, written in twins.values():
            if written and _geometry(host) != _geometry(tensor):  # It was resized.
                _on_device(host, tensor)
        return _mapped(up, output)

    def _check_host_operand(self, name, tensor):
        scalar = self.takes_scalars and not tensor.ndim and name not in self.written
        if not (
            scalar or self.packet is aten.copy_ or (name == "indices" and self.packet in _INDEXING)
        ):
            raise RuntimeError(f"{self.operator} needs all tensors on {NAME}, and {name} is not")

    def _note_waits(self, given):
        if self.packet is aten.copy_:
            crosses = given["self"].is_cpu != given["src"].is_cpu and given["self"].numel()
            if crosses and not given.get("non_blocking"):
                waits.append("download" if given["self"].is_cpu else "upload")
        elif self.packet in _INDEXING:
            if any(i is not None and (i.is_cpu or i.dtype == torch.bool) for i in given["indices"]):
                waits.append("index")
        elif self.reads:
            waits.append(self.packet.__name__)


def _geometry(tensor):
    return tensor.shape, tensor.stride(), tensor.data_ptr()


def _register_kernels(library):
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    without_cpu_entry = ("copy_", "convolution", "convolution_backward", "_linalg_check_errors")
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, full = name.partition("::")
        base, _, overload = full.partition(".")
        if namespace != "aten" or has(name, "CompositeImplicitAutograd"):
            continue
        if has(name, "CPU") or full in without_cpu_entry or base.startswith("_foreach_"):
            operator = getattr(getattr(aten, base), overload or "default")
            touches_no_values = operator.is_view or base == "set_"
            kernel = _by_the_cpu(operator) if touches_no_values else _Kernel(operator).__call__
            library.impl(operator, kernel, "PrivateUse1")


def _by_the_cpu(operator):
    return lambda *args, **kwargs: operator.redispatch(_CPU_KERNEL, *args, **kwargs)


def _register_autocast(library):
    """The commonest lines of CUDA's policy."""

    def casting(operator, dtype):
        def cast(value):
            eligible = isinstance(value, Tensor) and value.dtype in (torch.float32, torch.bfloat16)
            return value.to(dtype) if eligible else value

        def kernel(*args, **kwargs):
            with torch.autocast(NAME, enabled=False):
                return operator(*map(cast, args), **{k: cast(v) for k, v in kwargs.items()})

        library.impl(operator, kernel, "AutocastPrivateUse1")

    for packet in (
        aten.conv2d,
        aten.linear,
        aten.matmul,
        aten.bmm,
        aten.scaled_dot_product_attention,
    ):
        casting(packet.default, torch.bfloat16)
    for operator in (aten.layer_norm.default, aten.group_norm.default, aten.softmax.int):
        casting(operator, torch.float32)


def _cloned(storage, plain=torch.UntypedStorage.clone):
    """The device has no allocator, which `copy.deepcopy` would ask for."""
    if storage.device.type != NAME:
        return plain(storage)
    host = torch.empty(0, dtype=torch.uint8, device=CPU).set_(storage.host.clone())
    return _on_device(host).untyped_storage()


def _unpickled(storage, location):
    if location.startswith(NAME):
        host = torch.empty(0, dtype=torch.uint8, device=CPU).set_(storage)
        return _on_device(host).untyped_storage()


_KERNELS, _FALLBACKS = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_register_kernels(_KERNELS)
_register_autocast(_KERNELS)
_FALLBACKS.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
torch.get_device_module(NAME).get_amp_supported_dtype = lambda: [torch.bfloat16]
torch.UntypedStorage.clone = _cloned
torch.serialization.register_package(0, lambda _: None, _unpickled)
torch.Tensor.pin_memory = torch.Tensor.clone
