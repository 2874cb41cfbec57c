"""The reference for extraction: transformers alone, one prompt at a time, with hooks."""

import pyarrow.compute as pc
import torch
import transformers as hf
from PIL import Image


class Plain:
    def __init__(self, name, **processor_options):
        self.options = processor_options
        self.vision = hasattr(hf.AutoConfig.from_pretrained(name), "vision_config")
        auto = hf.AutoModelForImageTextToText if self.vision else hf.AutoModelForCausalLM
        self.model = auto.from_pretrained(name, dtype=torch.float32).eval()
        self.processor = (hf.AutoProcessor if self.vision else hf.AutoTokenizer).from_pretrained(name)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)

    def inputs(self, record):
        paths = record.get("images") or ([record["image"]] if "image" in record else [])
        images = [Image.open(path).convert("RGB") for path in paths]
        if "text" in record or not (self.processor.chat_template or images):
            opening = "<bos>" if isinstance(self.processor, hf.PaliGemmaProcessor) else ""
            return self.tokenizer(opening + (record.get("text") or record["prompt"]), return_tensors="pt")
        if not self.processor.chat_template:
            text = "<image>" * len(images) + record["prompt"]
            inputs = self.processor(text=[text], images=[images], return_tensors="pt")
            return {name: value for name, value in inputs.items() if name != "labels"}
        content = record.get("prompt")
        if self.vision:
            content = [
                *({"type": "image", "image": image} for image in images),
                {"type": "text", "text": content},
            ]
        messages = record.get("messages") or [{"role": "user", "content": content}]
        return self.processor.apply_chat_template(
            messages,
            add_generation_prompt=messages[-1]["role"] != "assistant",
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            **({"processor_kwargs": dict(self.options)} if self.options else {}),
        )

    @torch.no_grad()
    def run(self, inputs):
        """The states [stages, tokens, d] and the logits."""
        parts = dict(self.model.get_decoder().named_children())
        layers = parts.get("layers") or parts["h"]
        names = ("norm", "ln_f", "final_layer_norm", "final_layernorm", "norm_f")
        states = []
        hooks = [
            module.register_forward_pre_hook(lambda _, args: states.append(args[0][0].clone()))
            for module in [*layers, next(parts[name] for name in names if name in parts)]
        ]
        logits = self.model(**inputs).logits[0]
        for hook in hooks:
            hook.remove()
        return torch.stack(states), logits

    def assert_matches(self, cache, records):
        assert cache.examples["example_id"].to_pylist() == [str(r.get("id", n)) for n, r in enumerate(records)]
        stored = torch.stack([cache.states(stage) for stage in cache.stages])
        for name, record in zip(cache.examples["example_id"], records, strict=True):
            rows = torch.from_numpy(
                pc.indices_nonzero(pc.equal(cache.tokens["example_id"], name)).to_numpy().astype(int)
            )
            tokens = cache.tokens.take(rows.numpy()).to_pydict()
            inputs = self.inputs(record)
            states, logits = self.run(inputs)
            assert inputs["input_ids"][0, tokens["position"]].tolist() == tokens["token_id"]
            assert tokens["position"][-1] == len(logits) - 1
            assert relative_error(stored[:, rows], states[cache.stages][:, tokens["position"]]) < 1e-4
            assert relative_error(cache.readout(stored[-1, rows]), logits[tokens["position"]]) < 1e-4


def relative_error(ours, theirs):
    """The worst over all vectors."""
    return ((ours.float() - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max().item()


def text_prefixes(cache):
    """For each row of a whole cache of text, the ids up to it."""
    prefixes = []
    for token in cache.tokens.select(["position", "token_id"]).to_pylist():
        prefixes.append((*(prefixes[-1] if token["position"] else ()), token["token_id"]))
    return prefixes


def unseen_rows(cache, groups):
    """A view of the rows whose prefix no example of the groups has."""
    prefixes = text_prefixes(cache)
    seen = {prefixes[row] for row in cache.select(group=groups).rows}
    return cache.take([prefix not in seen for prefix in prefixes])
