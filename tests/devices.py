"""What a load asks of a GPU, shown without one."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class OnAnotherDevice(torch.Tensor):
    """Has values, on the CPU, and says that it lies on a second GPU."""

    @property
    def device(self):
        return torch.device("cuda:1")


class CopiesOffTheHost(TorchDispatchMode):
    """Counts the bytes of new tensors that are made on any device but the CPU."""

    bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        copies = (torch.ops.aten._to_copy.default, torch.ops.aten.clone.default)
        if operator in copies and result.device.type != "cpu":
            self.bytes += result.nbytes
        return result


class MetaAsAGpu(TorchDispatchMode):
    """Lets a tensor on the meta device be copied to the host, where it is zeros."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._to_copy.default and args[0].is_meta:
            args = (torch.zeros(args[0].shape, dtype=args[0].dtype),)
        return operator(*args, **kwargs or {})
