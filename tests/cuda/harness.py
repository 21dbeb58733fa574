"""Two GPUs that hold no data, and counts of what is asked of them.

CUDA tensors are torch's fake ones, and CPU tensors are real. What needs a driver has a stand-in.
So this shows devices, operators, bytes, allocations and waits. It shows no values and no times,
nor how many kernels torch launches for one of its operators.
"""

import contextlib
import math
import sys
import weakref
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor, UntypedStorage
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.optim.optimizer import _foreach_supported_types
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

import hydra_optim.optimizers.update.route  # noqa: F401 (a module must be loaded to get a stand-in)
from hydra_optim.kernels import Column, table
from tests.cuda.traffic import bytes_of_operator, bytes_per_element, tensors_in

aten = torch.ops.aten
ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
DEVICE_BIT = 44
"""Above this bit, an address holds its device's index plus 1."""


@dataclass
class Counts:
    operators: list[tuple[str, int]] = field(default_factory=list)
    """The name and the GPU of each operator, copy and Triton launch. Views are left out."""
    waits: list[str] = field(default_factory=list)
    """What the host waited for."""
    moved: int = 0
    """Bytes read and written."""
    kept: int = 0
    """Bytes allocated and not freed."""
    peak: int = 0
    """The most that `kept` has been."""

    @property
    def names(self):
        return [name for name, _ in self.operators]


class FakeGpus(TorchDispatchMode):
    """A CUDA tensor may have a `known` value: if it came from the host, or is a scalar."""

    def __init__(self):
        super().__init__()
        self.counts = Counts()
        self.scalar = 2.0
        """Stands in for a scalar that depends on the data, such as a norm."""
        self.is_behind = False
        """Whether events are still pending when they are asked."""
        self._current, self._in_flight = 0, []
        self._addresses, self._used = {}, 0

    @contextlib.contextmanager
    def counting(self):
        self.counts = Counts()
        try:
            yield self.counts
        finally:
            self.counts = Counts()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is torch.ops.prim.device.default:  # Most calls are this, so it goes no further.
            return args[0].fake_device
        if operator.namespace != "aten":
            return operator(*args, **kwargs)
        inputs = tensors_in([args, kwargs])
        devices = {tensor.device for tensor in inputs} | {kwargs.get("device")} - {None}
        if all(device.type != "cuda" for device in devices):
            with unset_fake_temporarily():
                return operator(*args, **kwargs)
        if operator is aten._local_scalar_dense.default:  # Stands in for `.item()`.
            self._wait("item")
            with _disable_current_modes():
                return self._value(args[0]).item()

        name = operator.overloadpacket.__name__
        if operator in (aten._to_copy.default, aten.copy_.default) and len(devices) > 1:
            result = self._transfer(operator, args, kwargs)
        elif name.startswith("_fused_"):  # Stands in for kernels that trust their pointers.
            result = None
            assert len(devices) == 1, f"{name} got tensors on {devices}"
        else:
            result = operator(*args, **kwargs)  # Fake tensors refuse a mixture of devices.
            self._follow_scalar(operator, args, kwargs, inputs, result)

        made = [tensor for tensor in tensors_in(result) if tensor.is_cuda and self._place(tensor)]
        changes = operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags
        if (made or changes or name == "_to_copy") and name not in ALLOCATIONS:
            gpu = next(tensor for tensor in made + inputs if tensor.is_cuda).device.index
            self.counts.operators.append((name, gpu))
            self.counts.moved += bytes_of_operator(operator, args, kwargs, made)
        return result

    def _value(self, tensor):
        if tensor.is_cpu:
            return tensor
        known = getattr(tensor, "known", None)
        return torch.full(tensor.shape, self.scalar).to(tensor.dtype) if known is None else known

    def _follow_scalar(self, operator, args, kwargs, inputs, result):
        """So that a flag which is worked out from a norm reads as it would."""
        if isinstance(result, Tensor) and inputs and not any(t.ndim for t in [*inputs, result]):
            with _disable_current_modes():
                args, kwargs = tree_map_only(Tensor, self._value, (args, kwargs))
                result.known = operator(*args, **{k: v for k, v in kwargs.items() if k != "device"})

    def _transfer(self, operator, args, kwargs):
        if operator is aten.copy_.default:
            target, source, non_blocking = (*args, kwargs.get("non_blocking"))[:3]
        else:
            source, non_blocking = args[0], kwargs.get("non_blocking")
            like = {"dtype": kwargs.get("dtype") or source.dtype, "device": kwargs["device"]}
            with (
                unset_fake_temporarily() if like["device"].type == "cpu" else contextlib.ExitStack()
            ):
                target = torch.empty(source.shape, **like)
        if not non_blocking and (source.is_cpu or target.is_cpu):
            self._wait("copy to the host" if target.is_cpu else "copy from the host")
        with _disable_current_modes():
            if target.is_cuda:
                if source.is_cpu or not source.ndim:
                    target.known = self._value(source).to(target.dtype, copy=True)
            elif non_blocking:  # Until it has arrived, whoever reads it gets NaN.
                self._in_flight.append((target.fill_(math.nan), self._value(source)))
            else:
                target.copy_(self._value(source))
        return target

    def _wait(self, reason):
        self.counts.waits.append(reason)
        self._catch_up()

    def _catch_up(self):
        with _disable_current_modes():
            while self._in_flight:
                target, value = self._in_flight.pop()
                target.copy_(value)
        return True

    def _place(self, tensor):
        """Give its storage an address and count its bytes, unless that has been done."""
        storage, counts = tensor.untyped_storage(), self.counts
        if (key := id(storage)) in self._addresses:
            return False
        size = storage.nbytes()
        self._addresses[key] = (tensor.device.index + 1 << DEVICE_BIT) + self._used
        self._used += size + -size % 512
        counts.kept += size
        counts.peak = max(counts.peak, counts.kept)

        def free():
            del self._addresses[key]
            if counts is self.counts:
                counts.kept -= size

        weakref.finalize(storage, free)
        return True

    def _address(self, tensor):
        start = self._addresses[id(tensor.untyped_storage())]
        return start + tensor.storage_offset() * tensor.itemsize

    def _launch(self, kernel, *args, grid, warmup, **named):
        """Stands in for Triton. The table is the one that our own code made."""
        given = dict(zip(kernel.arg_names, args, strict=False)) | named
        rows, tensors = given["rows"].known.numpy(), tensors_in(given)
        addresses = [*rows[:, : len(Column)].ravel().tolist(), *map(Tensor.data_ptr, tensors)]
        gpus = {(address >> DEVICE_BIT) - 1 for address in addresses if address}
        assert gpus == {self._current}, f"a launch on GPU {self._current} got memory of {gpus}"
        name = kernel.__name__
        if name == "run_chunk":
            name, sizes = given["KIND"], rows[:, table.SIZE]
            assert grid == (sum(-(-sizes // given["CHUNK"])),)
            self.counts.moved += int(sizes.sum()) * sum(bytes_per_element(name, given["FORMATS"]))
        self.counts.moved += sum(tensor.nbytes for tensor in tensors)
        self.counts.operators.append((f"triton {name}", self._current))

    def _exchange_device(self, index):
        before, self._current = self._current, index
        return before

    def stand_ins(self):
        """Each as its owner, its name and what takes its place."""
        import triton

        address, start = Tensor.data_ptr, UntypedStorage.data_ptr
        event = SimpleNamespace(
            query=lambda: not self.is_behind and self._catch_up(),
            synchronize=lambda: self._wait("event"),
        )
        stream = SimpleNamespace(
            record_event=lambda: event, synchronize=lambda: self._wait("stream")
        )
        yield Tensor, "data_ptr", lambda t: self._address(t) if t.is_cuda else address(t)
        yield UntypedStorage, "data_ptr", lambda s: self._addresses.get(id(s)) or start(s)
        yield Tensor, "pin_memory", Tensor.clone
        yield torch.cuda, "current_stream", lambda device=None: stream
        yield torch.cuda, "synchronize", lambda device=None: self._wait("device")
        yield torch.cuda, "is_current_stream_capturing", lambda: False
        yield torch.cuda, "get_device_properties", lambda _: SimpleNamespace(L2_cache_size=50 << 20)
        yield torch.cuda, "_exchange_device", self._exchange_device
        yield torch.cuda, "_maybe_exchange_device", self._exchange_device
        yield triton.JITFunction, "run", lambda *args, **named: self._launch(*args, **named)
        # Both we and torch keep subclasses of Tensor from fast kernels, and a fake tensor is one.
        yield (
            sys.modules["torch.optim.optimizer"],
            "_foreach_supported_types",
            [
                *_foreach_supported_types,
                FakeTensor,
            ],
        )
        for module in _modules("hydra_optim.kernels.", "hydra_optim.optimizers.update."):
            yield module, "type", lambda value: Tensor if type(value) is FakeTensor else type(value)


@contextlib.contextmanager
def fake_gpus():
    # Autograd counts the devices once. Fake ones would each get a thread, and then no later test
    # could fork and call `backward`.
    torch.zeros((), requires_grad=True).backward()
    gpus = FakeGpus()
    with contextlib.ExitStack() as stack:
        stack.callback(_forget)
        for owner, name, stand_in in gpus.stand_ins():
            stack.enter_context(mock.patch.object(owner, name, stand_in, create=True))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield stack.enter_context(gpus)


def _forget():
    """A cache must not hand a fake tensor, or a choice made for one, to the next test."""
    for module in _modules("hydra_optim.kernels."):
        for value in vars(module).values():
            if hasattr(value, "cache_clear"):
                value.cache_clear()


def _modules(*prefixes):
    return [module for name, module in list(sys.modules.items()) if name.startswith(prefixes)]
