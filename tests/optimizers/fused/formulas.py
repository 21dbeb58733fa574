"""One step of each algorithm on one tensor, written as apex's kernels compute it.

Each function takes the weight, its gradient, its state and the settings, with `t` the number of
this step. It updates the state and returns the new weight. Tests call them in float64.
"""

import torch


def biases(o, t):
    return [1 - beta**t if o["bias_correction"] else 1.0 for beta in o["betas"]]


def adam_direction(p, g, state, o, t, weight):
    (beta1, beta2), (bias1, bias2) = o["betas"], biases(o, t)
    if not o["adam_w_mode"]:
        g = g + o["weight_decay"] * p
    m = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + weight * g
    v = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * g * g
    direction = (m / bias1) / ((v / bias2).sqrt() + o["eps"])
    return direction + o["weight_decay"] * p if o["adam_w_mode"] else direction


def adam(p, g, state, o, t):
    return p - o["lr"] * adam_direction(p, g, state, o, t, 1 - o["betas"][0])


def lamb(p, g, state, o, t):
    if o["max_grad_norm"] is not None and o["grad_norm"] > o["max_grad_norm"]:
        g = g / (o["grad_norm"] / o["max_grad_norm"])
    weight = 1 - o["betas"][0] if o["grad_averaging"] else 1
    update = adam_direction(p, g, state, o, t, weight)
    adapts = (o["use_nvlamb"] or o["weight_decay"] != 0) and p.norm() != 0 and update.norm() != 0
    return p - o["lr"] * (p.norm() / update.norm() if adapts else 1) * update


def novograd(p, g, state, o, t):
    (beta1, beta2), (bias1, bias2) = o["betas"], biases(o, t)
    latest = g.norm() if o["norm_type"] == 2 else g.abs().max()
    norm = state.get("exp_avg_norm", 0 if o["init_zero"] else latest)
    if o["norm_type"] == 2:
        norm = (beta2 * norm**2 + (1 - beta2) * latest**2).sqrt()
    else:
        norm = beta2 * norm + (1 - beta2) * latest
    state["exp_avg_norm"] = norm
    denominator = norm / bias2**0.5 + o["eps"]
    weight = 1 - beta1 if o["grad_averaging"] else 1
    if o["reg_inside_moment"]:
        g = g / denominator + o["weight_decay"] * p
    m = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + weight * g
    if o["reg_inside_moment"]:
        return p - o["lr"] * m / bias1
    return p - o["lr"] * (m / bias1 / denominator + o["weight_decay"] * p)


def sgd(p, g, state, o, t):
    if not o["wd_after_momentum"]:
        g = g + o["weight_decay"] * p
    if o["momentum"] != 0:
        m = g if t == 1 else o["momentum"] * state["momentum_buffer"] + (1 - o["dampening"]) * g
        state["momentum_buffer"] = m
        g = g + o["momentum"] * m if o["nesterov"] else m
    if o["wd_after_momentum"]:
        g = g + o["weight_decay"] * p
    return p - o["lr"] * g


def adagrad(p, g, state, o, t):
    g = g + o["weight_decay"] * p
    state["sum"] = state.get("sum", 0) + g * g
    return p - o["lr"] * g / (state["sum"].sqrt() + o["eps"])


def global_norm(grads):
    return (
        torch.tensor([float(g.double().norm()) for g in grads], dtype=torch.float64).norm().item()
    )
