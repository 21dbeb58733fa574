"""Libraries that no role was fitted to. Keep it so: their score estimates that on a new one."""

from functools import cache, partial

from torch import rand

from benchmarks.survey.fields import noise, small, words


@cache
def torchrl_models():
    """Its networks for DQN and DDPG."""
    from torchrl.modules.models import models

    def specimen(name, shapes, *arguments, hidden=""):
        def build():
            model = getattr(models, name)(*arguments)
            model(*noise(*shapes)())  # its layers are lazy
            return model

        return small(build, noise(*shapes), hidden=hidden)

    state, screen, action = (2, 11), (2, 3, 64, 64), (2, 6)
    return {
        "DuelingMlpDQNet": specimen("DuelingMlpDQNet", [state], 6),
        "DuelingCnnDQNet": specimen("DuelingCnnDQNet", [screen], 6),
        "DdpgMlpActor": specimen("DdpgMlpActor", [state], 6, hidden="mlp.2.weight"),
        "DdpgCnnActor": specimen("DdpgCnnActor", [screen], 6),
        "DdpgMlpQNet": specimen("DdpgMlpQNet", [state, action], hidden="mlp2.0.weight"),
        "DdpgCnnQNet": specimen("DdpgCnnQNet", [screen, action]),
    }


@cache
def facenet_models():
    """All four of its networks."""
    import facenet_pytorch as facenet

    def specimen(build, size, hidden="conv[23].weight"):
        return small(build, noise((2, 3, size, size)), vision="", hidden=hidden)

    return {
        "PNet": specimen(partial(facenet.PNet, pretrained=False), 12),
        "RNet": specimen(partial(facenet.RNet, pretrained=False), 24),
        "ONet": specimen(partial(facenet.ONet, pretrained=False), 48),
        "InceptionResnetV1": specimen(facenet.InceptionResnetV1, 96, hidden=""),
    }


@cache
def rtdl_models():
    """All three of its networks for tables."""
    import rtdl_revisiting_models as rtdl

    sizes = {"d_in": 11, "d_out": 6, "n_blocks": 3, "d_block": 32}
    residual = {"d_hidden_multiplier": 2, "dropout1": 0.1, "dropout2": 0}
    columns = {"n_cont_features": 11, "cat_cardinalities": [20, 20], "d_out": 6}
    return {
        "MLP": small(
            partial(rtdl.MLP, **sizes, dropout=0.1),
            noise((2, 11)),
            hidden="blocks.[12].linear.weight",
        ),
        "ResNet": small(partial(rtdl.ResNet, **sizes, **residual), noise((2, 11))),
        "FTTransformer": small(
            partial(rtdl.FTTransformer, **columns, **rtdl.FTTransformer.get_default_kwargs()),
            lambda: (rand(2, 11), words(2, 2)),
            first="cont_embeddings.weight",
            hidden="*.W_[qkv].weight",
        ),
    }


@cache
def demucs_models():
    """Its first and its latest network. torchaudio has the one between them."""
    from demucs.demucs import Demucs
    from demucs.htdemucs import HTDemucs

    sources, song = ["bass", "drums"], noise((1, 2, 8000))
    return {
        "Demucs": small(partial(Demucs, sources, channels=16, depth=5), song),
        "HTDemucs": small(partial(HTDemucs, sources, channels=16, use_train_segment=False), song),
    }


@cache
def denoising_diffusion_models():
    """Its denoisers for images and for series."""
    import denoising_diffusion_pytorch as diffusion
    from denoising_diffusion_pytorch.simple_diffusion import UViT

    image = noise((2, 3, 16, 16), (2,))
    karras = {"image_size": 16, "dim": 16, "channels": 3, "num_blocks_per_stage": 2}
    return {
        "Unet": small(partial(diffusion.Unet, 16), image),
        "Unet1D": small(partial(diffusion.Unet1D, 16), noise((2, 3, 16), (2,))),
        "KarrasUnet": small(partial(diffusion.KarrasUnet, **karras), image),
        "UViT": small(partial(UViT, 16), image),
    }


LIBRARIES = {
    "torchrl": torchrl_models,
    "facenet_pytorch": facenet_models,
    "rtdl_revisiting_models": rtdl_models,
    "demucs": demucs_models,
    "denoising_diffusion_pytorch": denoising_diffusion_models,
}
