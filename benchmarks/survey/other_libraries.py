"""Models of MONAI, torchaudio, Ultralytics, vit-pytorch and PyTorch Geometric, with inputs."""

import os
import pkgutil
from functools import cache, partial

import torch
from torch import zeros

from benchmarks.survey.flow import Specimen
from benchmarks.survey.libraries import ids, images, on_cpu


@cache
def monai_models():
    from monai.networks import nets

    found = {}

    def add(name, *arguments, vision=None, shape=(1, 64, 64), more=tuple, device="meta", **options):
        build = partial(getattr(nets, name), *arguments, **options)
        found[name] = Specimen(build, lambda: (zeros(2, *shape), *more()), vision, device=device)

    ends = {"spatial_dims": 2, "in_channels": 1, "out_channels": 3}
    levels = {"channels": (8, 16, 32, 64), "strides": (2, 2, 2)}
    add("UNet", **ends, **levels, num_res_units=2)
    add("AttentionUnet", **ends, **levels)
    add("BasicUNet", **ends)
    add("BasicUNetPlusPlus", **ends, deep_supervision=True)
    add("DynUNet", 2, 1, 3, [3] * 4, [1, 2, 2, 2], [2] * 3, deep_supervision=True)
    add("SegResNet", **ends)
    add("SegResNetDS", **ends, dsdepth=2, vision="encoder")
    add("VNet", **ends)
    add("HighResNet", **ends)
    add("UNETR", **ends, img_size=64, vision="vit")
    swin = on_cpu(partial(nets.SwinUNETR, **ends))
    found["SwinUNETR"] = Specimen(swin, images(64, 1), "swinViT", device="cpu")
    add("FlexibleUNet", 1, 3, "efficientnet-b0", vision="encoder", device="cpu")
    add("HoVerNet", out_classes=3, shape=(3, 256, 256))
    add("DenseNet121", **ends, vision="")
    add("SEResNet50", spatial_dims=2, in_channels=1, vision="")
    add("EfficientNetBN", "efficientnet-b0", False, in_channels=1, vision="", device="cpu")
    add("resnet18", spatial_dims=2, n_input_channels=1, vision="")
    add("ViT", 1, 64, 16, spatial_dims=2, classification=True, vision="")
    add("ViTAutoEnc", 1, 64, 16, spatial_dims=2)
    add("Regressor", (1, 64, 64), (2,), **levels, vision="")
    add("AutoEncoder", 2, 1, 1, (8, 16, 32), (2, 2, 2), num_res_units=2, vision="encode")
    add("VarAutoEncoder", 2, (1, 64, 64), 1, 8, (8, 16, 32), (2, 2, 2))
    add("AutoencoderKL", 2, vision="encoder")
    add("VQVAE", **ends, vision="encoder", device="cpu")
    add("DiffusionModelUNet", **ends, more=lambda: (zeros(2),))
    add("PatchDiscriminator", 2, 8, 1, vision="")
    add("RegUNet", 2, 1, 8, 3)
    add("Generator", (16,), (32, 8, 8), (16, 8, 1), (2, 2, 2), shape=(16,))
    add("FullyConnectedNet", 16, 2, (32, 32, 32), shape=(16,))
    return found


@cache
def torchaudio_models():
    from torchaudio import models

    def specimen(name, inputs, *arguments, device="meta", apart=(), **options):
        build = partial(getattr(models, name), *arguments, **options)
        return Specimen(build, inputs, apart=apart, device=device)

    def sound():
        return (zeros(2, 4000),)

    def frames():
        return zeros(2, 20, 80), ids(2) + 20

    def spoken():
        return zeros(2, 20, 80), ids(2) + 20, ids(2, 5), ids(2) + 5

    def written():
        return ids(2, 5), ids(2) + 5, zeros(2, 80, 6), ids(2) + 6

    def masked():
        return zeros(2, 16000), ids(2, 49)

    return {
        "wav2vec2_base": specimen("wav2vec2_base", sound, aux_num_out=29, device="cpu"),
        "wavlm_base": specimen("wavlm_base", sound, aux_num_out=29, device="cpu"),
        "hubert_pretrain_base": Specimen(on_cpu(models.hubert_pretrain_base), masked, device="cpu"),
        "Conformer": specimen("Conformer", frames, 80, 4, 128, 4, 31, device="cpu"),
        "Emformer": specimen("Emformer", frames, 80, 4, 128, 4, 4, device="cpu"),
        "emformer_rnnt_base": specimen("emformer_rnnt_base", spoken, 100, device="cpu"),
        "ConvTasNet": specimen("ConvTasNet", lambda: (zeros(2, 1, 4000),)),
        "DeepSpeech": specimen("DeepSpeech", lambda: (zeros(2, 1, 20, 80),), 80, 64),
        "Wav2Letter": specimen("Wav2Letter", lambda: (zeros(2, 1, 16000),)),
        "WaveRNN": specimen(
            "WaveRNN", lambda: (zeros(2, 1, 24), zeros(2, 1, 128, 10)), [2, 2], 16, 4
        ),
        "Tacotron2": specimen("Tacotron2", written, device="cpu"),
        "hdemucs_low": specimen(
            "hdemucs_low", lambda: (torch.rand(1, 2, 8000),), ["a", "b"], device="cpu"
        ),
        "squim_objective_base": specimen(
            "squim_objective_base", lambda: (torch.rand(2, 4000),), device="cpu"
        ),
    }


@cache
def ultralytics_models():
    os.environ.update(YOLO_OFFLINE="true", YOLO_VERBOSE="false")
    from ultralytics.nn import tasks

    def specimen(kind, name, size=64):
        build = partial(getattr(tasks, f"{kind}Model"), f"{name}.yaml", verbose=False)
        return Specimen(on_cpu(build), images(size), device="cpu")

    found = {
        name: specimen("Detection", name)
        for name in ("yolov3-tiny", "yolov5n", "yolov6n", "yolov8n", "yolov9t", "yolov10n")
    }
    return found | {
        "yolo11n-seg": specimen("Segmentation", "yolo11n-seg"),
        "yolo11n-pose": specimen("Pose", "yolo11n-pose"),
        "yolo11n-cls": specimen("Classification", "yolo11n-cls"),
        "rtdetr-l": specimen("RTDETRDetection", "rtdetr-l", 128),
    }


@cache
def vit_pytorch_models():
    def specimen(path, **options):
        def build():
            return pkgutil.resolve_name(f"vit_pytorch.{path}")(num_classes=10, **options)

        return Specimen(on_cpu(build), images(64), "", device="cpu")

    sized = {"image_size": 64, "dim": 32, "heads": 2, "mlp_dim": 64}
    flat = sized | {"patch_size": 8, "depth": 3}
    staged = {"dim": 32, "depth": (1, 2, 1)}
    return {
        "ViT": specimen("vit:ViT", **flat),
        "SimpleViT": specimen("simple_vit:SimpleViT", **flat),
        "DeepViT": specimen("deepvit:DeepViT", **flat),
        "CaiT": specimen("cait:CaiT", **flat, cls_depth=2),
        "parallel ViT": specimen("parallel_vit:ViT", **flat),
        "patch merger": specimen("vit_with_patch_merger:ViT", **flat),
        "T2TViT": specimen("t2t:T2TViT", **sized, depth=3),
        "PiT": specimen("pit:PiT", **flat | {"depth": (2, 2)}),
        "CrossViT": specimen(
            "cross_vit:CrossViT", image_size=64, sm_patch_size=8, sm_dim=32, lg_dim=64, depth=2
        ),
        "LeViT": specimen("levit:LeViT", image_size=64, dim=32, depth=2, heads=2, mlp_mult=2),
        "CvT": specimen("cvt:CvT", s3_depth=2),
        "MaxViT": specimen("max_vit:MaxViT", **staged, window_size=2),
        "MobileViT": specimen(
            "mobile_vit:MobileViT",
            image_size=(64, 64),
            dims=[32, 48, 64],
            channels=[16, 16, 24, 24, 32, 32, 40, 40, 48, 48, 96],
        ),
        "CCT": specimen("cct:CCT", img_size=64, embedding_dim=32, num_layers=3, num_heads=2),
    }


@cache
def geometric_models():
    from torch_geometric import nn

    def graph():
        ring = torch.arange(8)
        return torch.rand(8, 6), torch.stack([ring, ring.roll(1)])

    def bonds():
        return *graph(), torch.rand(8, 5), ids(8)

    def specimen(name, *arguments, inputs=graph, **options):
        build = partial(getattr(nn, name), *arguments, **options)
        return Specimen(on_cpu(build), inputs, device="cpu")

    sizes = (6, 16, 4, 3)
    return {name: specimen(name, *sizes) for name in ("GCN", "GraphSAGE", "GIN", "EdgeCNN")} | {
        "GAT": specimen("GAT", *sizes, jk="cat", norm="batch_norm"),
        "MLP": specimen("MLP", [6, 16, 16, 16, 3], inputs=lambda: graph()[:1]),
        "GraphUNet": specimen("GraphUNet", 6, 16, 3, 2),
        "AttentiveFP": specimen("AttentiveFP", 6, 16, 3, 5, 3, 2, inputs=bonds),
        "LINKX": specimen("LINKX", 8, 6, 16, 3, 3),
    }
