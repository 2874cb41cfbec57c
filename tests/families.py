"""Tiny random models of every supported family, each with its real processor class.

Every weight gets noise, norms and biases included, and softcaps and windows are small, so that ignoring any of
them changes the result.
"""

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

TEXT = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 1024,
    "pad_token_id": 0,
    "eos_token_id": 1,
    "bos_token_id": 2,
    "vocab_size": 320,
}
GEMMA = TEXT | {
    "head_dim": 16,
    "query_pre_attn_scalar": 16,
    "final_logit_softcapping": 3.0,
    "sliding_window": 12,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
SQUARE = {"height": 32, "width": 32}


def template(image, opening=""):
    return (
        opening + "{% for m in messages %}<turn>{{ m.role }}\n"
        "{% if m.content is string %}{{ m.content | trim }}{% else %}{% for c in m.content %}"
        "{% if c.type == 'image' %}" + image + "{% else %}{{ c.text | trim }}{% endif %}"
        "{% endfor %}{% endif %}<end>{% endfor %}{% if add_generation_prompt %}<turn>assistant:{% endif %}"
    )


def tokenizer(*unnamed, bos=False, **named):
    """Byte-level with no merges: one token a byte."""
    alphabet = ["<pad>", "<eos>", "<bos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<turn>", "<end>", *unnamed])
    if bos:
        backend.post_processor = processors.TemplateProcessing(
            single="<bos> $A", pair="<bos> $A $B:1", special_tokens=[("<bos>", 2)]
        )
    specials = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=named, **specials)


def _qwen(config_class, processor_class, sections, vision, patch, video, text=None):
    marks = "<|vision_start|>", "<|vision_end|>"
    words = tokenizer(*marks, image_token="<|image_pad|>", video_token="<|video_pad|>")
    start, end = words.convert_tokens_to_ids(marks)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    config = config_class(
        text_config=TEXT | {"head_dim": 16, "rope_parameters": rope} | (text or {}),
        vision_config={"hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32} | vision,
        image_token_id=words.image_token_id,
        video_token_id=words.video_token_id,
        vision_start_token_id=start,
        vision_end_token_id=end,
    )
    images = hf.Qwen2VLImageProcessor(patch_size=patch, min_pixels=32 * 32, max_pixels=128 * 128)
    chat = template("<|vision_start|><|image_pad|><|vision_end|>")
    return config, processor_class(images, words, video, chat_template=chat)


def qwen2_5_vl():
    vision = {"depth": 2, "fullatt_block_indexes": [1]}
    return _qwen(hf.Qwen2_5_VLConfig, hf.Qwen2_5_VLProcessor, [2, 3, 3], vision, 14, hf.Qwen2VLVideoProcessor())


def qwen3_vl():
    vision = {"depth": 3, "deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
    return _qwen(hf.Qwen3VLConfig, hf.Qwen3VLProcessor, [4, 2, 2], vision, 16, hf.Qwen3VLVideoProcessor())


def qwen3_5_vl():
    vision = {"depth": 2, "num_position_embeddings": 16}
    return _qwen(hf.Qwen3_5Config, hf.Qwen3VLProcessor, [2, 1, 1], vision, 16, hf.Qwen3VLVideoProcessor(), HYBRID)


def internvl():
    words = tokenizer(
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>",
        video_token="<video>",
    )
    config = hf.InternVLConfig(
        text_config=TEXT | {"model_type": "qwen3", "head_dim": 16},
        vision_config=VISION | {"image_size": [32, 32], "patch_size": [8, 8]},
        image_token_id=words.context_image_token_id,
        image_seq_length=4,
    )
    images = hf.GotOcr2ImageProcessor(size=SQUARE, max_patches=4)
    video, chat = hf.InternVLVideoProcessor(), template("<IMG_CONTEXT>\n")
    return config, hf.InternVLProcessor(images, words, video, image_seq_length=4, chat_template=chat)


def llava_onevision():
    words, grid = tokenizer(image_token="<image>", video_token="<video>"), [[32, 32], [32, 64], [64, 32]]
    config = hf.LlavaOnevisionConfig(
        text_config=TEXT | {"model_type": "qwen2"},
        vision_config=VISION | {"model_type": "siglip_vision_model", "vision_use_head": False},
        image_token_index=words.image_token_id,
        video_token_index=words.video_token_id,
        image_grid_pinpoints=grid,
    )
    images = hf.LlavaOnevisionImageProcessor(size=SQUARE, image_grid_pinpoints=grid)
    options = {
        "num_image_tokens": 16,
        "vision_feature_select_strategy": "full",
        "chat_template": template("<image>"),
    }
    return config, hf.LlavaOnevisionProcessor(images, words, hf.LlavaOnevisionVideoProcessor(), **options)


def paligemma2():
    images = hf.SiglipImageProcessor(size=SQUARE)
    images.image_seq_length = 16
    processor = hf.PaliGemmaProcessor(images, tokenizer(bos=True))
    config = hf.PaliGemmaConfig(
        text_config=GEMMA | {"model_type": "gemma2", "vocab_size": len(processor.tokenizer), "sliding_window": 64},
        vision_config=VISION | {"model_type": "siglip_vision_model", "vision_use_head": False},
        image_token_index=processor.image_token_id,
        vocab_size=len(processor.tokenizer),
        projection_dim=32,
        hidden_size=32,
    )
    return config, processor


def idefics3():
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    words, chat = tokenizer("<global-img>", *tiles), template("<image>", "<bos>")
    processor = hf.Idefics3Processor(images, words, image_seq_len=4, chat_template=chat)
    config = hf.Idefics3Config(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=VISION,
        image_token_id=processor.image_token_id,
        scale_factor=2,
        pad_token_id=0,
    )
    return config, processor


def gemma3():
    words = tokenizer(bos=True, boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<soft>")
    config = hf.Gemma3Config(
        text_config=GEMMA,
        vision_config=VISION,
        mm_tokens_per_image=4,
        boi_token_index=words.boi_token_id,
        eoi_token_index=words.eoi_token_id,
        image_token_index=words.image_token_id,
    )
    images, chat = hf.Gemma3ImageProcessor(size=SQUARE), template("<start_of_image>", "<bos>")
    return config, hf.Gemma3Processor(images, words, chat_template=chat, image_seq_length=4)


def modernvbert():
    _, processor = idefics3()
    words = processor.tokenizer
    words.add_special_tokens({"cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"})
    ids = {"cls_token_id": words.cls_token_id, "sep_token_id": words.sep_token_id}
    text = _without("num_key_value_heads") | ids | {"local_attention": 16}
    shape = {"image_token_id": processor.image_token_id, "pixel_shuffle_factor": 2}
    return hf.ModernVBertConfig(text_config=text, vision_config=VISION, **shape), processor


def _chatting(config, bos=False):
    words = tokenizer(bos=bos)
    words.chat_template = template("", "<bos>" if bos else "")
    return config, words


def _without(*names):
    return {name: value for name, value in TEXT.items() if name not in names}


VISION_FAMILIES = {
    build.__name__: build for build in (qwen2_5_vl, qwen3_vl, internvl, llava_onevision, paligemma2, idefics3, gemma3)
}
TEXT_FAMILIES = {
    "qwen3": lambda: _chatting(hf.Qwen3Config(**TEXT, head_dim=16)),
    "llama": lambda: _chatting(hf.LlamaConfig(**TEXT), bos=True),
    "gemma2": lambda: _chatting(hf.Gemma2Config(**GEMMA), bos=True),
    "gpt2": lambda: (hf.GPT2Config(**_without("intermediate_size", "num_key_value_heads")), tokenizer()),
    "gpt_neox": lambda: (hf.GPTNeoXConfig(**_without("num_key_value_heads")), tokenizer()),
}
UNLISTED_FAMILIES = {
    "mistral": lambda: _chatting(hf.MistralConfig(**TEXT, sliding_window=12), bos=True),
    "cohere": lambda: _chatting(hf.CohereConfig(**TEXT)),
    "phi": lambda: (hf.PhiConfig(**TEXT), tokenizer()),
    "bloom": lambda: (hf.BloomConfig(vocab_size=320, hidden_size=32, n_layer=4, n_head=2), tokenizer()),
    "mamba": lambda: (hf.MambaConfig(vocab_size=320, hidden_size=32, num_hidden_layers=2), tokenizer()),
}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 32,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 16}
TEXT_FAMILIES["qwen3_moe"] = lambda: _chatting(hf.Qwen3MoeConfig(**TEXT, **EXPERTS))
UNLISTED_FAMILIES["qwen3_5"] = lambda: _chatting(hf.Qwen3_5TextConfig(**TEXT, **HYBRID))
REFUSED_FAMILIES = {
    "opt": lambda: (
        hf.OPTConfig(**_without("num_key_value_heads"), ffn_dim=64, word_embed_proj_dim=16),
        tokenizer(),
    ),
}
FAMILIES = (
    VISION_FAMILIES
    | TEXT_FAMILIES
    | UNLISTED_FAMILIES
    | REFUSED_FAMILIES
    | {"modernvbert": modernvbert, "qwen3_5_vl": qwen3_5_vl}
)


def auto_class(family):
    if family == "modernvbert":
        return hf.AutoModelForMaskedLM
    return hf.AutoModelForImageTextToText if family in (*VISION_FAMILIES, "qwen3_5_vl") else hf.AutoModelForCausalLM


def save_tiny(family, folder, seed=0):
    torch.manual_seed(seed)
    config, processor = FAMILIES[family]()
    model = auto_class(family).from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
