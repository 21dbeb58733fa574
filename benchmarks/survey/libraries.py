"""Models of torchvision, diffusers, open_clip and segmentation_models_pytorch, with inputs."""

import logging
from functools import cache, partial

import torch
from torch import zeros

from benchmarks.survey.flow import Specimen


def images(size=224, channels=3):
    return lambda: (zeros(2, channels, size, size),)


def on_cpu(build):
    """For a model that reads a tensor's values while it is built."""

    def built():
        with torch.device("cpu"):
            return build()

    return built


def ids(*shape):
    return zeros(shape, dtype=torch.long)


@cache
def torchvision_models():
    from torchvision import models

    def model(name, **options):
        return partial(models.get_model, name, weights=None, **options)

    def scenes(size=64):
        target = {
            "boxes": torch.tensor([[8.0, 8, 40, 40]]),
            "labels": ids(1) + 1,
            "masks": torch.ones(1, size, size, dtype=torch.uint8),
            "keypoints": torch.tensor([[[20.0, 20, 1]] * 17]),
        }
        return [torch.rand(3, size, size) for _ in range(2)], [target, target]

    classifiers = (
        "alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s maxvit_t mnasnet1_0 "
        "mobilenet_v2 mobilenet_v3_large resnet18 resnet50 resnext50_32x4d shufflenet_v2_x1_0 "
        "squeezenet1_1 swin_t swin_v2_t vgg11 vgg16_bn vit_b_32"
    )
    found = {name: Specimen(model(name), images(), "") for name in classifiers.split()}
    found["regnet_y_400mf"] = Specimen(on_cpu(model("regnet_y_400mf")), images(64), "", (), "cpu")
    found["googlenet"] = Specimen(model("googlenet", init_weights=False), images(), "")
    found["inception_v3"] = Specimen(model("inception_v3", init_weights=False), images(299), "")
    for name in ("fcn_resnet50", "deeplabv3_resnet50", "deeplabv3_mobilenet_v3_large"):
        build = model(name, weights_backbone=None, aux_loss=True)
        found[name] = Specimen(build, images(), "backbone")
    build = model("lraspp_mobilenet_v3_large", weights_backbone=None)
    found["lraspp_mobilenet_v3_large"] = Specimen(build, images(), "backbone")
    small = {"min_size": 64, "max_size": 64}
    rois = small | {"box_batch_size_per_image": 4}
    for name, options in {
        "fasterrcnn_resnet50_fpn": rois,
        "fasterrcnn_resnet50_fpn_v2": rois,
        "fasterrcnn_mobilenet_v3_large_fpn": rois,
        "maskrcnn_resnet50_fpn": rois,
        "keypointrcnn_resnet50_fpn": rois,
        "retinanet_resnet50_fpn": small,
        "fcos_resnet50_fpn": small,
        "ssd300_vgg16": {},
        "ssdlite320_mobilenet_v3_large": {},
    }.items():
        build = model(name, weights_backbone=None, **options)
        found[name] = Specimen(build, scenes, "backbone", device="cpu")
    for name in ("r3d_18", "mc3_18", "r2plus1d_18", "s3d", "mvit_v2_s", "swin3d_t"):
        found[name] = Specimen(model(name), lambda: (zeros(2, 3, 16, 224, 224),), "")
    return found


@cache
def segmentation_models():
    import segmentation_models_pytorch as smp

    def specimen(kind, encoder, **options):
        build = partial(getattr(smp, kind), encoder, encoder_weights=None, **options)
        return Specimen(build, images(256), "encoder")

    kinds = "Unet UnetPlusPlus MAnet Linknet FPN PSPNet PAN DeepLabV3 DeepLabV3Plus UPerNet"
    found = {f"{kind}-resnet18": specimen(kind, "resnet18") for kind in kinds.split()}
    for encoder in ("mobilenet_v2", "vgg11", "densenet121", "tu-convnext_atto"):
        found[f"Unet-{encoder}"] = specimen("Unet", encoder)
    found["Unet-13-channels"] = Specimen(
        specimen("Unet", "resnet18", in_channels=13).build, images(64, 13), "encoder"
    )
    found["Unet-with-labels"] = specimen("Unet", "resnet18", aux_params={"classes": 4})
    return found


@cache
def open_clip_models():
    import open_clip

    logging.disable(logging.WARNING)  # that no weights were loaded

    def specimen(name, size=224, length=77, apart=("text",), headless=()):
        def build():
            return open_clip.create_model(name, device=torch.get_default_device())

        def inputs():
            return zeros(2, 3, size, size), ids(2, length)

        return Specimen(build, inputs, "visual", apart, headless=headless)

    return {
        "ViT-B-32": specimen("ViT-B-32"),
        "RN50": specimen("RN50"),
        "convnext_tiny": specimen("convnext_tiny"),
        "EVA02-B-16": specimen("EVA02-B-16"),
        "ViT-B-16-SigLIP": specimen("ViT-B-16-SigLIP", length=64, headless=("visual",)),
        "MobileCLIP-S1": specimen("MobileCLIP-S1", size=256),
        "swin_base": specimen("swin_base_patch4_window7_224"),
        "coca_ViT-B-32": specimen("coca_ViT-B-32", length=76, apart=("text", "text_decoder")),
    }


@cache
def diffusers_models():
    import diffusers

    diffusers.logging.set_verbosity_error()
    found = {}

    def add(name, shapes, vision=None, more=dict, **options):
        def inputs():
            return {key: zeros(shape) for key, shape in shapes.items()} | more()

        found[name] = Specimen(partial(getattr(diffusers, name), **options), inputs, vision)

    def denoiser(name, latents, text, more=dict, options=None, **shapes):
        shapes |= {"hidden_states": latents, "encoder_hidden_states": text, "timestep": (1,)}
        add(name, shapes, more=more, **{"num_layers": 4} | (options or {}))

    image, video = (1, 3, 64, 64), (1, 3, 5, 64, 64)
    unet = {"sample": (1, 4, 32, 32), "timestep": (1,), "encoder_hidden_states": (1, 7, 1280)}
    add("UNet2DModel", {"sample": image, "timestep": (1,)})
    add("UNet2DConditionModel", unet)
    add("ControlNetModel", unet | {"controlnet_cond": (1, 3, 256, 256)})
    clip = {"sample": (1, 4, 2, 32, 32), "encoder_hidden_states": (1, 7, 1024)}
    add("UNet3DConditionModel", unet | clip)
    sound = {
        "down_block_types": ["DownResnetBlock1D"] * 3,
        "up_block_types": ["UpResnetBlock1D"] * 2,
        "mid_block_type": "MidResTemporalBlock1D",
        "out_block_type": "OutConv1DBlock",
        "block_out_channels": [32, 64, 128],
        "time_embedding_type": "positional",
        "use_timestep_embedding": True,
        "act_fn": "mish",
    }
    add("UNet1DModel", {"sample": (1, 2, 256), "timestep": (1,)}, **sound)
    stages = {
        "down_block_types": ["DownEncoderBlock2D"] * 3,
        "up_block_types": ["UpDecoderBlock2D"] * 3,
        "block_out_channels": [32, 64, 128],
        "layers_per_block": 2,
    }
    add("AutoencoderKL", {"sample": image}, "encoder", **stages)
    add("VQModel", {"sample": image}, "encoder", **stages)
    add("AutoencoderTiny", {"sample": image}, "encoder")
    add("AutoencoderDC", {"sample": (1, 3, 256, 256)}, "encoder")
    add("AutoencoderKLWan", {"sample": video}, "encoder")
    add(
        "DiTTransformer2DModel",
        {"hidden_states": (1, 4, 32, 32), "timestep": (1,)},
        more=lambda: {"class_labels": ids(1)},
        num_layers=4,
    )
    denoiser(
        "PixArtTransformer2DModel",
        (1, 4, 32, 32),
        (1, 7, 4096),
        lambda: {"added_cond_kwargs": {"resolution": None, "aspect_ratio": None}},
        {"sample_size": 32, "caption_channels": 4096},
    )
    denoiser("SD3Transformer2DModel", (1, 16, 32, 32), (1, 7, 4096), pooled_projections=(1, 2048))
    places = {"img_ids": (16, 3), "txt_ids": (7, 3)}
    flux = ((1, 16, 64), (1, 7, 4096), dict, {"num_single_layers": 6})
    denoiser("FluxTransformer2DModel", *flux, pooled_projections=(1, 768), **places)
    denoiser("ChromaTransformer2DModel", *flux, **places)
    denoiser("WanTransformer3DModel", (1, 16, 2, 8, 8), (1, 7, 4096))
    denoiser("CogVideoXTransformer3DModel", (1, 13, 16, 60, 90), (1, 226, 4096))
    denoiser("SanaTransformer2DModel", (1, 32, 32, 32), (1, 7, 2304))
    denoiser(
        "HunyuanVideoTransformer3DModel",
        (1, 16, 2, 8, 8),
        (1, 7, 4096),
        lambda: {"encoder_attention_mask": ids(1, 7) + 1},
        {"num_single_layers": 6},
        pooled_projections=(1, 768),
        guidance=(1,),
    )
    add(
        "AuraFlowTransformer2DModel",
        {"hidden_states": (1, 4, 32, 32), "encoder_hidden_states": (1, 7, 2048), "timestep": (1,)},
        num_single_dit_layers=6,
    )
    return found
