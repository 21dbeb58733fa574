"""Seeded random steps, to be taken by a kernel and by an oracle in float64."""

import random

import numpy as np
import torch
from timm.optim import Lion

from hydra_optim import kernels
from hydra_optim.kernels import Column, Extras, Formula, Pass, Rounding
from tests.optimizers.fused import formulas

ALGORITHMS = ["adam", "sgd", "lamb", "novograd", "lion"]
SHAPES = [(), (0, 3), (1,), (7,), (33, 31), (4099,), (5, 37, 3, 4), (2, 3, 2, 3, 2)]
STATE = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"]


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.ndim > 1 else tensor


class Case:
    def __init__(self, algorithm, seed, dtype, device, shapes=SHAPES, layout=None):
        pick = random.Random(f"{algorithm}{seed}")
        generator = torch.Generator().manual_seed(seed)

        def flip():
            return pick.random() < 0.5

        self.algorithm, self.dtype = algorithm, dtype
        self.o = {
            "lr": pick.choice([0.03, 0.1]),
            "betas": pick.choice([(0.9, 0.999), (0.5, 0.9), (0.0, 0.99)]),
            "eps": pick.choice([1e-8, 0.1]),
            "weight_decay": pick.choice([0, 0.1, 0.3]),
            "momentum": pick.choice([0, 0.9, 0.5, 0.8]),
        }
        if algorithm == "lion":  # With round betas, some blends would be 0 but for rounding.
            self.o["betas"] = pick.choice([(0.90123, 0.99), (0.31237, 0.4)])
        flags = "adam_w_mode maximize amsgrad bias_correction grad_averaging use_nvlamb"
        for flag in f"{flags} reg_inside_moment init_zero max_norm nesterov".split():
            self.o[flag] = flip()
        self.o["nesterov"] &= self.o["momentum"] > 0
        self.o["dampening"] = 0 if self.o["nesterov"] else 0.25
        self.divisor = pick.choice([None, 2.5])
        self.alpha = pick.choice([None, None, 0.3, 0.8])
        self.average_weight = pick.choice([None, 0.1, 0.6])
        self.rounding = Rounding([pick.getrandbits(32) for _ in shapes], seed) if flip() else None
        self.steps = torch.tensor([pick.choice([1.0, 2.0, 40.0]) for _ in shapes], device=device)

        layouts = [pick.choice([channels_last, torch.clone]) for _ in shapes]
        layouts = [layout] * len(shapes) if layout else layouts

        # Each tensor may come from a group of its own.
        self.multiples = {
            "lr": np.array([pick.choice([1, 1, 0.5]) for _ in shapes]),
            "weight_decay": np.array([pick.choice([1, 1, 0.5, 0]) for _ in shapes]),
        }

        def column(dtype, positive=False):
            values = [torch.randn(shape, generator=generator) for shape in shapes]
            values = [value.abs() + 0.1 if positive else value for value in values]
            return [lay(v.to(device, dtype)) for lay, v in zip(layouts, values, strict=True)]

        wide, moment = torch.promote_types(dtype, torch.float32), kernels.moment_dtype(dtype)
        self.tensors = {name: column(dtype) for name in ("param", "grad", "slow")}
        self.tensors |= {name: column(moment, positive="sq" in name) for name in STATE}
        self.tensors["average"] = column(wide)
        self.norms = torch.rand(len(shapes), generator=generator).to(device, wide) + 1

    def with_masters(self):
        """The state becomes fp32. Every fifth weight is one that the user has changed."""
        t, self.rounding = self.tensors, None
        t |= {name: [1.001 * tensor.float() for tensor in t[name]] for name in ["slow", *STATE]}
        t["master"] = [1.01 * param.float() for param in t["param"]]
        for param, master in zip(t["param"], t["master"], strict=True):
            changed = torch.arange(param.numel(), device=param.device).view(param.shape) % 5 == 1
            param.copy_(torch.where(changed, master / 2, master))
        return self

    def run(self, skip=None, whole=None):
        o, t = self.o, self.tensors
        extras = Extras(
            divisor=self.divisor and self.steps.new_full((), self.divisor),
            skip=None if skip is None else torch.full((), skip, device=self.steps.device),
            slow=t["slow"] if self.alpha else (),
            alpha=self.alpha or 0,
            averages=t["average"] if self.average_weight else (),
            average_weight=self.average_weight or 0,
            rounding=self.rounding,
            masters=t.get("master", ()),
        )

        def options(names):
            rates = {name: o[name] * each for name, each in self.multiples.items()}
            return {name: o[name] for name in names.split()} | rates | {"extras": extras}

        lists = t["param"], t["grad"], t["exp_avg"]
        apex = "betas eps bias_correction grad_averaging"
        if self.algorithm == "adam":
            more = options("betas eps maximize") | {"decoupled": o["adam_w_mode"]}
            more["max_exp_avg_sqs"] = t["max_exp_avg_sq"] if o["amsgrad"] else ()
            kernels.adam_(*lists, t["exp_avg_sq"], self.steps, **more)
        elif self.algorithm == "sgd":
            kernels.sgd_(*lists, self.steps, **options("momentum dampening nesterov maximize"))
        elif self.algorithm == "lamb":
            more = options(f"{apex} adam_w_mode use_nvlamb")
            kernels.lamb_(*lists, t["exp_avg_sq"], self.steps, **more, whole=whole)
        elif self.algorithm == "novograd":
            more = options(f"{apex} reg_inside_moment init_zero max_norm")
            kernels.novograd_(*lists, self.norms, self.steps, **more, whole=whole)
        elif self.algorithm == "lion":
            columns = dict(zip([Column.PARAM, Column.GRAD, Column.MOMENT], lists, strict=True))
            (beta1, beta2), sign = o["betas"], -1 if o["maximize"] else 1
            formula = Formula(sign=sign, beta1=beta1, grad_weight=1 - beta1, beta2=beta2)
            kernels.elementwise_(Pass.LION, columns, formula, decoupled=True, **options(""))
        else:
            kernels.finish_(t["param"], extras)
        return self

    def expected(self):
        """Every tensor after the step, and NovoGrad's norms. Call it before the step."""
        result = {
            name: [tensor.to("cpu", torch.float64, copy=True) for tensor in tensors]
            for name, tensors in self.tensors.items()
        }
        norms = self.norms.to("cpu", torch.float64, copy=True)
        for row, step in enumerate(self.steps.tolist()):
            t = {name: tensors[row] for name, tensors in result.items()}
            if "master" in t:
                kept = t["master"].float().to(self.dtype) == t["param"]
                t["param"][kept] = t["master"][kept]
            if t["param"].numel():
                own = {
                    name: self.o[name] * each[row].item() for name, each in self.multiples.items()
                }
                self._update(t, norms[row], step, self.o | own)
            if self.alpha:
                t["slow"] += self.alpha * (t["param"] - t["slow"])
                t["param"].copy_(t["slow"])
            if self.average_weight:
                t["average"] += self.average_weight * (t["param"] - t["average"])
            if "master" in t:
                t["master"].copy_(t["param"])
        return result, norms

    def _update(self, t, norm, step, o):
        """Adam and SGD are torch's own, Lion is timm's, and the others are apex's formulas."""
        param = t["param"]
        param.grad = t["grad"] / (self.divisor or 1)
        shared = {name: o[name] for name in ("lr", "weight_decay", "maximize")}
        if self.algorithm == "adam":
            cls = torch.optim.AdamW if o["adam_w_mode"] else torch.optim.Adam
            adam = cls([param], betas=o["betas"], eps=o["eps"], amsgrad=o["amsgrad"], **shared)
            adam.state[param] = {"step": torch.tensor(step - 1), **{key: t[key] for key in STATE}}
            adam.step()
        elif self.algorithm == "sgd":
            shared |= {name: o[name] for name in ("momentum", "dampening", "nesterov")}
            sgd = torch.optim.SGD([param], **shared)
            sgd.state[param] = {"momentum_buffer": t["exp_avg"] if step > 1 else None}
            sgd.step()
            if o["momentum"]:
                t["exp_avg"].copy_(sgd.state[param]["momentum_buffer"])
        elif self.algorithm == "lion":
            lion = Lion([param], betas=o["betas"], foreach=False, **shared)
            lion.state[param] = {"exp_avg": t["exp_avg"]}
            lion.step()
        elif self.algorithm != "finish":
            t = t | {"exp_avg_norm": norm}
            keys = ["exp_avg", "exp_avg_sq", "exp_avg_norm"]
            state = {key: t[key] for key in (keys if step > 1 or o["init_zero"] else keys[:2])}
            o = o | {"max_grad_norm": None, "norm_type": 0 if o["max_norm"] else 2}
            param.copy_(getattr(formulas, self.algorithm)(param, param.grad, state, o, step))
            for key, value in state.items():
                t[key].copy_(value)

    def check(self):
        """Take the step, and compare. A rounded value may be either neighbour of the true one."""
        expected, norms = self.expected()
        self.run()
        for name, tensors in self.tensors.items():
            for row, (actual, wanted) in enumerate(zip(tensors, expected[name], strict=True)):
                rtol = torch.finfo(actual.dtype).eps * (1 if self.rounding else 0.5)
                atol = 1e-12 if self.dtype == torch.float64 else 3e-6
                if self.dtype.itemsize == 2 and "master" not in self.tensors:
                    # These are computed from values already rounded.
                    rounded = name == "average" or (self.algorithm == "lamb" and name not in STATE)
                    atol = 0.02 if rounded and name != "grad" else atol
                torch.testing.assert_close(
                    actual.to("cpu", torch.float64),
                    wanted,
                    rtol=rtol + min(atol, 3e-6),
                    atol=atol,
                    equal_nan=True,
                    msg=lambda text, name=name, row=row: f"{name} {row} {self.o}: {text}",
                )
        filled = [param.numel() > 0 for param in self.tensors["param"]]
        actual = self.norms.to("cpu", torch.float64)
        torch.testing.assert_close(actual[filled], norms[filled], rtol=2e-6, atol=0, equal_nan=True)

    def values(self):
        return torch.cat([t.double().flatten() for ts in self.tensors.values() for t in ts]).cpu()
