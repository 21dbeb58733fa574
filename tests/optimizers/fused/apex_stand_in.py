"""A stand-in for `apex.optimizers` that runs on any device: its signatures, and its quirks.

`test_apex.py::TestQuirks` holds it to the real package wherever that is installed.
"""

import torch

from tests.optimizers.fused import formulas


class _StandIn(torch.optim.Optimizer):
    dtypes = (torch.float16, torch.float32)
    in_groups = ()

    def configure(self, params, arguments):
        if arguments.get("amsgrad"):
            raise RuntimeError("no AMSGrad")
        super().__init__(params, {name: arguments[name] for name in self.in_groups})
        elsewhere = (*self.in_groups, "self", "params")
        self.own = {name: value for name, value in arguments.items() if name not in elsewhere}
        if type(self).__name__ != "FusedAdam":
            self.device = self.param_groups[0]["params"][0].device

    def zero_grad(self):
        super().zero_grad()

    def stepped_groups(self):
        return self.param_groups

    def step(self, closure=None):
        loss = closure() if closure else None
        grads = [p.grad for g in self.param_groups for p in g["params"] if p.grad is not None]
        whole = {**self.own, "grad_norm": formulas.global_norm(grads)}
        for group in self.stepped_groups():
            self.step_group(group, [p for p in group["params"] if p.grad is not None], whole)
        return loss

    def step_group(self, group, params, whole):
        group["step"] = group.get("step", 0) + 1
        for param in params:
            self.launch(param, self.state[param], {**group, **whole}, group["step"])

    def launch(self, param, state, options, step):
        if param.dtype not in self.dtypes:
            raise RuntimeError("only fp16 and fp32")
        dtype = torch.float32 if type(self).__name__ == "FusedAdam" else param.dtype
        wide = {key: value.double() for key, value in state.items() if key != "step"}
        # Like the kernels, this pairs elements by their place in memory.
        grad = param.grad.as_strided(param.shape, param.stride())
        param.data.copy_(self.formula(param.data.double(), grad.double(), wide, options, step))
        for key, value in wide.items():
            if key not in state:
                state[key] = torch.zeros_like(param.data, dtype=dtype)
            if state[key].dtype != dtype and key != "exp_avg_norm":
                raise RuntimeError(f"the kernel would read {key} as {dtype}")
            state[key].copy_(value)


class FusedAdam(_StandIn):
    formula = staticmethod(formulas.adam)
    dtypes = (torch.float16, torch.bfloat16, torch.float32)
    in_groups = ("lr", "bias_correction", "betas", "eps", "weight_decay")

    def __init__(
        self, params, lr=1e-3, bias_correction=True, betas=(0.9, 0.999), eps=1e-8,
        adam_w_mode=True, weight_decay=0.0, amsgrad=False, set_grad_none=True, capturable=False,
        master_weights=False,
    ):  # fmt: skip
        self.configure(params, locals())
        self.param_groups_master = [{"params": group["params"]} for group in self.param_groups]

    def stepped_groups(self):
        return self.param_groups[: len(self.param_groups_master)]


class FusedLAMB(_StandIn):
    formula = staticmethod(formulas.lamb)
    in_groups = (*FusedAdam.in_groups, "grad_averaging", "max_grad_norm")

    def __init__(
        self, params, lr=1e-3, bias_correction=True, betas=(0.9, 0.999), eps=1e-6,
        weight_decay=0.01, amsgrad=False, adam_w_mode=True, grad_averaging=True,
        set_grad_none=True, max_grad_norm=1.0, use_nvlamb=False,
    ):  # fmt: skip
        self.configure(params, locals())

    def launch(self, param, state, options, step):
        options["max_grad_norm"] = float(self.defaults["max_grad_norm"])
        before = param.data.clone()
        super().launch(param, state, options, step)
        param.grad.copy_(before - param.data)


class FusedNovoGrad(_StandIn):
    formula = staticmethod(formulas.novograd)
    in_groups = (*FusedAdam.in_groups, "grad_averaging", "norm_type", "init_zero")

    def __init__(
        self, params, lr=1e-3, bias_correction=True, betas=(0.9, 0.999), eps=1e-8,
        weight_decay=0.0, amsgrad=False, reg_inside_moment=False, grad_averaging=True,
        norm_type=2, init_zero=False, set_grad_none=True,
    ):  # fmt: skip
        self.configure(params, locals())

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            group["exp_avg_sq"] = [norms.to(self.device) for norms in group["exp_avg_sq"]]

    def step_group(self, group, params, whole):
        group["step"] = group.get("step", 0) + 1
        by_dtype = [[p for p in params if p.dtype == dtype] for dtype in self.dtypes]
        if "exp_avg_sq" not in group:
            order, kept = 2 if group["norm_type"] == 2 else torch.inf, not group["init_zero"]
            first = [[kept * float(p.grad.float().norm(order)) for p in ps] for ps in by_dtype]
            group["exp_avg_sq"] = [torch.tensor(norms, device=self.device) for norms in first]
        for alike, norms in zip(by_dtype, group["exp_avg_sq"], strict=True):
            assert len(alike) == norms.numel()
            for param, norm in zip(alike, norms, strict=True):
                moment = self.state[param].setdefault("exp_avg", torch.zeros_like(param.data))
                state = {"exp_avg": moment, "exp_avg_norm": norm}
                self.launch(param, state, {**group, **whole}, group["step"])


class FusedSGD(_StandIn):
    formula = staticmethod(formulas.sgd)
    in_groups = ("lr", "momentum", "dampening", "weight_decay", "nesterov")

    def __init__(
        self, params, lr, momentum=0, dampening=0, weight_decay=0, nesterov=False,
        wd_after_momentum=False, materialize_master_grads=True, set_grad_none=False,
    ):  # fmt: skip
        self.configure(params, locals())

    def step_group(self, group, params, whole):
        for dtype in self.dtypes:
            alike = [param for param in params if param.dtype == dtype]
            step = 2 if alike and "momentum_buffer" in self.state[alike[-1]] else 1
            for param in alike:
                self.state[param].setdefault("momentum_buffer", torch.zeros_like(param.data))
                self.launch(param, self.state[param], {**group, **whole}, step)


class FusedAdagrad(_StandIn):
    formula = staticmethod(formulas.adagrad)
    in_groups = ("lr", "eps", "weight_decay")

    def __init__(
        self, params, lr=1e-2, eps=1e-10, weight_decay=0.0, set_grad_none=True,
        adagrad_w_mode=False,
    ):  # fmt: skip
        self.configure(params, locals())


CLASSES = (FusedAdam, FusedLAMB, FusedNovoGrad, FusedSGD, FusedAdagrad)
for stand_in in CLASSES:
    stand_in.__module__ = "apex.optimizers"
