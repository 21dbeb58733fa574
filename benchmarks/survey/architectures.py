"""Where each transformers architecture keeps its blocks and towers.

A stack maps the blocks' path (a regex; N is a number) to the config fields that count them. The
survey stops if they disagree. A tower is a module's path, or None if there is none to check.
"""

from dataclasses import dataclass, replace

LAYERS = "num_hidden_layers"
TEXT_LAYERS = f"text_config.{LAYERS}"
VISION_LAYERS = f"vision_config.{LAYERS}"


@dataclass(frozen=True)
class Facts:
    stacks: dict[str, str]
    vision: str | None = None
    text: str | None = None
    headless: tuple[str, ...] = ()
    """Parts whose last layers give features, and so need not be in the head."""


def text(blocks, count=LAYERS):
    """A bare language model, whose base model is the first segment of the blocks' path."""
    return Facts({blocks: count}, text=blocks.partition(".")[0])


def vision(blocks, count=LAYERS):
    return Facts({blocks: count}, vision=blocks.partition(".")[0])


def towers(image, language, image_blocks="encoder.layers.N", language_blocks="layers.N", **more):
    stacks = {
        f"{image}.{image_blocks}": VISION_LAYERS,
        f"{language}.{language_blocks}": TEXT_LAYERS,
    }
    return Facts(stacks | more, image, language)


T5 = {"encoder.block.N": "num_layers", "decoder.block.N": "num_decoder_layers"}
SEQ2SEQ = {"model.encoder.layers.N": "encoder_layers", "model.decoder.layers.N": "decoder_layers"}
DECODER = text("model.layers.N")
LLAVA = towers("model.vision_tower", "model.language_model")
CLIP = towers("vision_model", "text_model", language_blocks="encoder.layers.N")
QWEN_VL = Facts(
    {"model.visual.blocks.N": "vision_config.depth", "model.language_model.layers.N": TEXT_LAYERS},
    "model.visual",
    "model.language_model",
)
BLIP2 = towers(
    "vision_model",
    "language_model",
    language_blocks="model.decoder.layers.N",
    **{"qformer.encoder.layer.N": f"qformer_config.{LAYERS}"},
)

TEXT = {
    "AlbertForMaskedLM": text("albert.encoder.albert_layer_groups.N", "num_hidden_groups"),
    "BartForConditionalGeneration": Facts(SEQ2SEQ, text="model"),
    "BertForMaskedLM": text("bert.encoder.layer.N"),
    "BloomForCausalLM": text("transformer.h.N"),
    "CohereForCausalLM": DECODER,
    "DebertaV2ForSequenceClassification": text("deberta.encoder.layer.N"),
    "DistilBertForSequenceClassification": text("distilbert.transformer.layer.N"),
    "ElectraForPreTraining": text("electra.encoder.layer.N"),
    "FalconForCausalLM": text("transformer.h.N"),
    "Gemma2ForCausalLM": DECODER,
    "GPT2LMHeadModel": text("transformer.h.N"),
    "GPTNeoXForCausalLM": text("gpt_neox.layers.N"),
    "LlamaForCausalLM": DECODER,
    "MambaForCausalLM": text("backbone.layers.N"),
    "MobileBertForMaskedLM": text("mobilebert.encoder.layer.N"),
    "ModernBertForMaskedLM": DECODER,
    "OlmoForCausalLM": DECODER,
    "OPTForCausalLM": text("model.decoder.layers.N"),
    "Phi3ForCausalLM": DECODER,
    "RobertaForSequenceClassification": text("roberta.encoder.layer.N"),
    "RwkvForCausalLM": text("rwkv.blocks.N"),
    "T5ForConditionalGeneration": Facts(T5, text=""),
    "XLMWithLMHeadModel": text("transformer.ffns.N"),
    "XLNetLMHeadModel": text("transformer.layer.N"),
}
EXPERTS = {
    "DeepseekV3ForCausalLM": DECODER,
    "GptOssForCausalLM": DECODER,
    "JambaForCausalLM": DECODER,
    "Llama4ForCausalLM": DECODER,
    "MixtralForCausalLM": DECODER,
    "Qwen3MoeForCausalLM": DECODER,
    "Qwen3NextForCausalLM": DECODER,
    "SwitchTransformersForConditionalGeneration": Facts(T5, text=""),
}
VISION = {
    "BeitForImageClassification": vision("beit.layers.N"),
    "ConvNextForImageClassification": vision("convnext.encoder.stages.N.layers.N", "depths"),
    "DeformableDetrForObjectDetection": Facts(SEQ2SEQ, "model.backbone"),
    "DetrForObjectDetection": Facts(SEQ2SEQ, "model.backbone"),
    "Dinov2Model": Facts({"encoder.layer.N": LAYERS}, ""),
    "DPTForDepthEstimation": vision("dpt.encoder.layer.N"),
    "PoolFormerForImageClassification": vision("poolformer.encoder.block.N.N", "depths"),
    "ResNetForImageClassification": vision("resnet.encoder.stages.N.layers.N", "depths"),
    "SegformerForSemanticSegmentation": vision("segformer.stages.N.blocks.N", "depths"),
    "SwinForImageClassification": vision("swin.encoder.layers.N.blocks.N", "depths"),
    "Swinv2ForImageClassification": vision("swinv2.encoder.layers.N.blocks.N", "depths"),
    "VideoMAEForVideoClassification": vision("videomae.encoder.layer.N"),
    "ViTForImageClassification": vision("vit.layers.N"),
    "YolosForObjectDetection": vision("vit.encoder.layer.N"),
}
AUDIO = {
    "ASTForAudioClassification": Facts({"audio_spectrogram_transformer.layers.N": LAYERS}),
    "HubertForSequenceClassification": Facts({"hubert.encoder.layers.N": LAYERS}),
    "Wav2Vec2ForCTC": Facts({"wav2vec2.encoder.layers.N": LAYERS}),
    "WavLMForCTC": Facts({"wavlm.encoder.layers.N": LAYERS}),
    "WhisperForConditionalGeneration": Facts(SEQ2SEQ, text="model.decoder"),
}
MULTIMODAL = {
    "Blip2ForConditionalGeneration": BLIP2,
    "ClapModel": Facts(
        {
            "text_model.encoder.layer.N": TEXT_LAYERS,
            "audio_model.audio_encoder.layers.N.blocks.N": "audio_config.depths",
        },
        text="text_model",
    ),
    "CLIPModel": CLIP,
    "Gemma3ForConditionalGeneration": LLAVA,
    "GroundingDinoForObjectDetection": Facts(
        {
            "model.backbone.conv_encoder.model.swin.encoder.layers.N.blocks.N": (
                "backbone_config.depths"
            ),
            "model.text_backbone.encoder.layer.N": TEXT_LAYERS,
            **SEQ2SEQ,
        },
        "model.backbone",
        "model.text_backbone",
    ),
    "Idefics3ForConditionalGeneration": towers("model.vision_model", "model.text_model"),
    "InstructBlipForConditionalGeneration": BLIP2,
    "LlavaForConditionalGeneration": LLAVA,
    "MllamaForConditionalGeneration": Facts(
        {
            "model.vision_model.(global_)?transformer.layers.N": (
                f"{VISION_LAYERS} vision_config.num_global_layers"
            ),
            "model.language_model.layers.N": TEXT_LAYERS,
        },
        "model.vision_model",
        "model.language_model",
    ),
    "OwlViTForObjectDetection": replace(
        towers("owlvit.vision_model", "owlvit.text_model", language_blocks="encoder.layers.N"),
        headless=("owlvit",),
    ),
    "PaliGemmaForConditionalGeneration": LLAVA,
    "Qwen2AudioForConditionalGeneration": Facts(
        {
            "model.audio_tower.layers.N": "audio_config.encoder_layers",
            "model.language_model.layers.N": TEXT_LAYERS,
        },
        text="model.language_model",
    ),
    "Qwen2VLForConditionalGeneration": QWEN_VL,
    "Qwen3VLForConditionalGeneration": QWEN_VL,
    "SiglipModel": replace(CLIP, headless=("vision_model", "text_model")),
    "ViltForQuestionAnswering": Facts({"vilt.encoder.layer.N": LAYERS}),
}
ARCHITECTURES = TEXT | EXPERTS | VISION | AUDIO | MULTIMODAL

# Their passes need real values or a processor's inputs, and at full size the CPU is too slow.
UNTRACED = {
    "Blip2ForConditionalGeneration",
    "ClapModel",
    "DebertaV2ForSequenceClassification",
    "DeformableDetrForObjectDetection",
    "Gemma3ForConditionalGeneration",
    "GroundingDinoForObjectDetection",
    "Idefics3ForConditionalGeneration",
    "InstructBlipForConditionalGeneration",
    "LlavaForConditionalGeneration",
    "MllamaForConditionalGeneration",
    "PaliGemmaForConditionalGeneration",
    "Qwen2AudioForConditionalGeneration",
    "Qwen2VLForConditionalGeneration",
    "Qwen3VLForConditionalGeneration",
    "SwitchTransformersForConditionalGeneration",
    "ViltForQuestionAnswering",
    "XLNetLMHeadModel",
}
