"""Small transformers models of each family, with random weights, saved as a user's would be."""

import torch
import transformers as tf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.support.pictures import sample_photos

NAMES = ["ant", "bee", "cow", "dog"]
LABELS = {"id2label": dict(enumerate(NAMES)), "label2id": {n: i for i, n in enumerate(NAMES)}}
ENCODER = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "initializer_range": 0.2,
}
VISION = {**ENCODER, "image_size": 32, "patch_size": 8}
SQUARE = {"height": 32, "width": 32}
CROPPED = {"size": {"shortest_edge": 37}, "crop_size": SQUARE}
WORDS = ["[pad]", "[unk]", "this", "is", "a", "photo", "of", ".", "grey", "7", *NAMES, "[end]"]
TEXT = {**ENCODER, "vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 1}
TEXT["eos_token_id"] = len(WORDS) - 1
DECODER = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "num_queries": 12}
DECODER |= {"encoder_layers": 1, "decoder_layers": 1, **LABELS}
STAGES = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 32], "depths": [1, 1, 1, 1]}
ANY_SIZE = {"size": {"shortest_edge": 96, "longest_edge": 160}}


def vit(**changes):
    config = tf.ViTConfig(**VISION, **LABELS, **changes)
    return tf.ViTForImageClassification(config), tf.ViTImageProcessor(size=SQUARE)


def deep_vit():
    """As in a real one, nearly all of its work is in matrix products."""
    config = tf.ViTConfig(**VISION | {"num_hidden_layers": 5}, **LABELS)
    return tf.ViTForImageClassification(config), tf.ViTImageProcessor(size=SQUARE)


def dinov2():
    return tf.Dinov2Model(tf.Dinov2Config(**VISION)), tf.BitImageProcessor(**CROPPED)


def vit_without_pooler():
    model = tf.ViTModel(tf.ViTConfig(**VISION), add_pooling_layer=False)
    return model, tf.ViTImageProcessor(size=SQUARE)


def masked_autoencoder():
    decoder = {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1}
    model = tf.ViTMAEForPreTraining(tf.ViTMAEConfig(**VISION, **decoder))
    return model, tf.ViTImageProcessor(size=SQUARE)


def mobilevit():
    """Its processor gives blue first."""
    sizes = {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7, "num_attention_heads": 2}
    model = tf.MobileViTForImageClassification(tf.MobileViTConfig(**sizes, **LABELS))
    crop = {"height": 64, "width": 64}
    return model, tf.MobileViTImageProcessor(size={"shortest_edge": 72}, crop_size=crop)


def clip():
    config = tf.CLIPConfig(text_config=TEXT, vision_config=VISION, projection_dim=16)
    return tf.CLIPModel(config), tf.CLIPImageProcessor(**CROPPED), tokenizer()


def siglip():
    model = tf.SiglipModel(tf.SiglipConfig(text_config=TEXT, vision_config=VISION))
    model.logit_scale.data.fill_(2.0)
    model.logit_bias.data.fill_(-1.5)
    return model, tf.SiglipImageProcessor(size=SQUARE), tokenizer()


def detr():
    backbone = tf.ResNetConfig(**STAGES, out_features=["stage3"])
    config = tf.DetrConfig(backbone_config=backbone, init_std=0.2, **DECODER)
    model = tf.DetrForObjectDetection(config)
    model.model.query_position_embeddings.weight.data.normal_(0, 3)
    return model, tf.DetrImageProcessor(**ANY_SIZE)


def rt_detr():
    backbone = tf.RTDetrResNetConfig(**STAGES, out_indices=[2, 3, 4])
    widths = {"encoder_in_channels": [16, 16, 32], "decoder_in_channels": [32] * 3}
    config = tf.RTDetrConfig(backbone_config=backbone, encoder_hidden_dim=32, **widths, **DECODER)
    processor = tf.RTDetrImageProcessor(size={"height": 96, "width": 96})
    return _with_photo_statistics(tf.RTDetrForObjectDetection(config), processor), processor


def yolos():
    settings = {**VISION, "image_size": [96, 160], "patch_size": 16, "num_detection_tokens": 12}
    model = tf.YolosForObjectDetection(tf.YolosConfig(**settings, **LABELS))
    for name in ("detection_tokens", "position_embeddings"):
        getattr(model.vit.embeddings, name).data.normal_()
    return model, tf.YolosImageProcessor(**ANY_SIZE)


def segformer():
    sizes = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4}
    config = tf.SegformerConfig(**sizes, decoder_hidden_size=16, initializer_range=0.3, **LABELS)
    processor = tf.SegformerImageProcessor(size={"height": 64, "width": 64})
    return _with_photo_statistics(tf.SegformerForSemanticSegmentation(config), processor), processor


def tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[unk]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    end = [("[end]", len(WORDS) - 1)]
    words.post_processor = processors.TemplateProcessing("$A [end]", special_tokens=end)
    return tf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[pad]", unk_token="[unk]")


def save(family, folder, **changes):
    torch.manual_seed(0)
    for part in family(**changes):
        part.save_pretrained(folder)
    return folder


def _with_photo_statistics(model, processor):
    """Fit the batch norms, without which a random network's output hardly depends on the image."""
    model.eval()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train()
            layer.momentum = 1.0
    photos = [Image.open(path).convert("RGB") for path in sample_photos()]
    with torch.no_grad():
        model(processor(photos, return_tensors="pt").pixel_values)
    return model.eval()
