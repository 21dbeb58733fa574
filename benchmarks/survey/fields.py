"""Four models from each of ten libraries: reinforcement learning, speech, science and more.

They were drawn at random from each library's models, before any plan was made for them. Two of
Asteroid's, DCCRNet and XUMX, do not build with this torch, so the next two took their place.
"""

import ast
import os
import types
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import nn, rand

from benchmarks.survey.flow import Specimen
from benchmarks.survey.libraries import ids, on_cpu


def small(build, inputs, **facts):
    return Specimen(on_cpu(build), inputs, device="cpu", **facts)


def noise(*shapes):
    return lambda: tuple(rand(shape) for shape in shapes)


def words(*shape):
    return torch.randint(1, 20, shape)


@cache
def stable_baselines3_models():
    from gymnasium import spaces
    from stable_baselines3 import dqn, ppo, sac

    state, screen = spaces.Box(-1, 1, (11,)), spaces.Box(0, 255, (3, 36, 36), "uint8")
    choice, force = spaces.Discrete(6), spaces.Box(-1, 1, (6,))

    def policy(cls, observations, actions):
        def build():
            model = cls(observations, actions, lambda progress: 1e-3)
            for name, tensor in model.named_parameters():
                tensor.requires_grad_("_target." not in name)  # no optimizer is given these
            return model

        return build

    def act_and_judge(model, seen, action):
        return model.actor.action_log_prob(seen), model.critic(seen, action)

    both = spaces.Dict(state=state, screen=screen)
    return {
        "DQN-MultiInput": small(
            policy(dqn.MultiInputPolicy, both, choice),
            lambda: ({"state": rand(2, 11), "screen": rand(2, 3, 36, 36)},),
            run=lambda model, seen: model.q_net(seen),
        ),
        "SAC-Mlp": small(
            policy(sac.MlpPolicy, state, force),
            noise((2, 11), (2, 6)),
            run=act_and_judge,
            hidden="actor.latent_pi.2.weight critic.qf?.2.weight",
        ),
        "SAC-Cnn": small(
            policy(sac.CnnPolicy, screen, force),
            noise((2, 3, 36, 36), (2, 6)),
            run=act_and_judge,
            hidden="actor.*.cnn.[24].weight critic.*.cnn.[24].weight",
        ),
        "PPO-Cnn": small(
            policy(ppo.CnnPolicy, screen, choice),
            lambda: (rand(2, 3, 36, 36), ids(2)),
            vision="",
            hidden="*.cnn.[24].weight *.linear.0.weight",
            run=lambda model, seen, action: model.evaluate_actions(seen, action),
        ),
    }


@cache
def tianshou_models():
    from tianshou.utils.net import common, continuous, discrete

    def on_trunk(cls, trunk=(), **options):
        def build():
            net = common.Net(state_shape=11, hidden_sizes=[64, 64, 64], **dict(trunk))
            return cls(preprocess_net=net, **options)

        return build

    ends = {"action_shape": 6, "hidden_sizes": [32]}

    def with_proposals():
        quantiles = on_trunk(discrete.FullQuantileFunction, **ends)()
        fractions = discrete.FractionProposalNetwork(8, 64)
        return nn.ModuleDict({"model": quantiles, "fraction_model": fractions})

    def propose(parts, seen):
        (quantiles, fractions, _), _ = parts["model"](seen, parts["fraction_model"])
        return quantiles, fractions.taus, fractions.entropies

    return {
        "ImplicitQuantileNetwork": small(
            on_trunk(discrete.ImplicitQuantileNetwork, **ends),
            lambda: (rand(2, 11), 8),
            first="embed_model.net.0.weight",
        ),
        "ContinuousActorDeterministic": small(
            on_trunk(continuous.ContinuousActorDeterministic, **ends), noise((2, 11))
        ),
        "ContinuousCritic": small(
            on_trunk(continuous.ContinuousCritic, {"action_shape": 6, "concat": True}),
            noise((2, 11), (2, 6)),
        ),
        "FullQuantileFunction": small(
            with_proposals, noise((2, 11)), run=propose, last="fraction_model.net.weight"
        ),
    }


@cache
def speechbrain_models():
    from speechbrain.lobes.models import DiffWave, EnhanceResnet, ESPnetVGG
    from speechbrain.lobes.models.transformer import TransformerLM

    return {
        "TransformerLM": small(
            partial(TransformerLM.TransformerLM, 50, 32, 2, 4, d_ffn=64), lambda: (words(2, 7),)
        ),
        "ESPnetVGG": small(
            partial(ESPnetVGG.ESPnetVGG, (2, 12, 20), rnn_neurons=32, projection_neurons=24),
            noise((2, 12, 20)),
        ),
        "DiffWave": small(
            partial(DiffWave.DiffWave, 20, 4, 16, 2, 50),
            lambda: (rand(2, 1, 512), words(2), rand(2, 20, 2)),
        ),
        "EnhanceResnet": small(
            partial(
                EnhanceResnet.EnhanceResnet, channel_counts=[8, 8, 16, 16, 32, 32], dense_nodes=64
            ),
            noise((2, 4000)),
        ),
    }


@cache
def asteroid_models():
    from asteroid import models

    return {
        "DPRNNTasNet": small(partial(models.DPRNNTasNet, 2, n_repeats=3), noise((2, 2000))),
        "DeMask": small(models.DeMask, noise((2, 2000))),
        "DPTNet": small(partial(models.DPTNet, 2, n_repeats=3), noise((2, 2000))),
        "FasNetTAC": small(partial(models.FasNetTAC, 2), noise((2, 3, 2000))),
    }


@cache
def neuraloperator_models():
    from neuralop import models

    sizes = ((8, 8), 3, 1, 16)
    layers = {
        "n_modes": [[8, 8]] * 4,
        "n_heads": [2] * 4,
        "per_layer_scaling_factors": [[1, 1]] * 4,
        "attention_scaling_factors": [1] * 4,
    }

    def with_uncertainty():
        model = models.UQNO(models.FNO(*sizes))
        model.base_model.requires_grad_(False)  # it was trained before, and runs under no_grad
        return model

    field = noise((2, 3, 16, 16))
    return {
        "CODANO": small(partial(models.CODANO, hidden_variable_codimension=8, **layers), field),
        "FNO": small(partial(models.FNO, *sizes), field),
        "UQNO": small(with_uncertainty, field),
        "TFNO": small(partial(models.TFNO, *sizes), field),
    }


@cache
def deepxde_models():
    os.environ["DDE_BACKEND"] = "pytorch"
    from deepxde import nn as nets

    def specimen(cls, sizes, *shapes, hidden="*linears.1.weight"):
        given = noise(*shapes)
        inputs = given if len(shapes) == 1 else lambda: (given(),)
        return small(partial(cls, *sizes, "tanh", "Glorot normal"), inputs, hidden=hidden)

    branch, trunk = [50, 40, 40, 40], [2, 40, 40, 40]
    return {
        "DeepONet": specimen(nets.DeepONet, (branch, trunk), (4, 50), (4, 2)),
        "PFNN": specimen(
            nets.PFNN, ([2, 32, [16, 16], [16, 16], 2],), (4, 2), hidden="layers.1.?.weight"
        ),
        "MIONetCartesianProd": specimen(
            nets.MIONetCartesianProd, (branch, branch, trunk), (4, 50), (4, 50), (7, 2)
        ),
        "FNN": specimen(nets.FNN, ([2, 32, 32, 32, 1],), (4, 2)),
    }


@cache
def schnetpack_models():
    dataloader = torch.utils.data.dataloader
    dataloader.T_co = dataloader._T_co  # it imports this by its name in torch 2.4
    import schnetpack as spk

    keys = spk.properties

    def molecule():
        ring = torch.arange(5)
        atoms = {keys.Z: words(5), keys.R: rand(5, 3), keys.idx_m: ids(5)}
        pairs = {keys.idx_i: ring, keys.idx_j: ring.roll(1), keys.offsets: torch.zeros(5, 3)}
        return (atoms | pairs | {keys.electric_field: rand(1, 3)},)

    def specimen(name, **options):
        def build():
            basis = {
                "radial_basis": spk.nn.GaussianRBF(20, 5.0),
                "cutoff_fn": spk.nn.CosineCutoff(5.0),
            }
            return spk.model.NeuralNetworkPotential(
                getattr(spk.representation, name)(32, 3, **basis, **options),
                [spk.atomistic.PairwiseDistances()],
                [spk.atomistic.Atomwise(32, output_key="energy")],
            )

        return small(build, molecule)

    return {
        "PaiNN": specimen("PaiNN"),
        "SchNet": specimen("SchNet"),
        "SO3net": specimen("SO3net", lmax=2),
        "FieldSchNet": specimen("FieldSchNet", external_fields=[keys.electric_field]),
    }


@cache
def torch_rechub_models():
    from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature
    from torch_rechub.models import matching, ranking

    def sparse(*names):
        return [SparseFeature(name, 20, 16) for name in names or ("user", "item", "shop")]

    def history(name):
        return [SequenceFeature(name, 20, 16, "concat", "item")]

    def batch():
        clicks = {name: words(4) for name in ("user", "item", "shop")}
        return (clicks | {"price": rand(4), "seen": words(4, 5), "skipped": words(4, 3)},)

    def sessions():
        features = sparse("user"), history("seen"), sparse("item"), history("skipped")
        return matching.GRU4Rec(*features, {"dims": [32, 16]})

    dense, mlp = [DenseFeature("price")], {"dims": [64, 32]}
    return {
        "AFM": small(lambda: ranking.AFM(sparse(), 16), batch),
        "AutoInt": small(lambda: ranking.AutoInt(sparse(), dense, mlp_params=mlp), batch),
        "GRU4Rec": small(sessions, batch),
        "WideDeep": small(lambda: ranking.WideDeep(dense, sparse(), mlp), batch),
    }


@cache
def x_transformers_models():
    import x_transformers as xt

    def language_model(layers=xt.Decoder):
        return xt.TransformerWrapper(
            num_tokens=50, max_seq_len=16, attn_layers=layers(dim=32, depth=3, heads=2)
        )

    def masked():
        return xt.NonAutoregressiveWrapper(language_model(xt.Encoder), mask_id=49)

    sizes = {"num_tokens": 50, "depth": 3, "heads": 2, "max_seq_len": 16}
    sides = {f"{side}_{key}": size for side in ("enc", "dec") for key, size in sizes.items()}

    def text():
        return (words(2, 16),)

    return {
        "TransformerWrapper": small(language_model, text),
        "NonAutoregressiveWrapper": small(masked, text),
        "NextLatentWrapper": small(lambda: xt.NextLatentWrapper(language_model(), dim=32), text),
        "XTransformer": small(
            partial(xt.XTransformer, dim=32, **sides),
            lambda: text() + text(),
            apart=("encoder", "decoder"),
        ),
    }


@cache
def d2l_models():
    """A textbook's classes, defined with no file behind them, as at a prompt."""
    source = Path(find_spec("d2l").origin).with_name("torch.py").read_text()
    cells = [
        cell
        for cell in ast.parse(source).body
        if "IPython" not in ast.unparse(cell) and "matplotlib_inline" not in ast.unparse(cell)
        if not ast.unparse(cell).startswith("d2l = ")
    ]
    d2l = types.ModuleType("__main__")
    d2l.d2l = d2l
    exec(compile(ast.Module(cells, []), "<cell>", "exec"), vars(d2l))

    def specimen(cls, arguments, inputs, **facts):
        def build():
            model = cls(*arguments)
            model(*inputs())  # its layers are lazy
            return model

        return small(build, inputs, **facts)

    sizes = (50, 32, 64, 2, 3, 0.1)
    return {
        "SoftmaxRegression": specimen(d2l.SoftmaxRegression, (10, 0.1), noise((2, 1, 8, 8))),
        "LinearRegression": specimen(d2l.LinearRegression, (0.1,), noise((2, 8))),
        "TransformerEncoder": specimen(
            d2l.TransformerEncoder, sizes, lambda: (words(2, 7), None), headless=("",)
        ),
        "BERTModel": specimen(
            d2l.BERTModel, sizes, lambda: (words(2, 7), ids(2, 7), None, ids(2, 3))
        ),
    }


LIBRARIES = {
    "stable_baselines3": stable_baselines3_models,
    "tianshou": tianshou_models,
    "speechbrain": speechbrain_models,
    "asteroid": asteroid_models,
    "neuraloperator": neuraloperator_models,
    "deepxde": deepxde_models,
    "schnetpack": schnetpack_models,
    "torch_rechub": torch_rechub_models,
    "x_transformers": x_transformers_models,
    "d2l": d2l_models,
}
