"""The reference for patching: transformers alone, and a whole hooked forward pass for each cell."""

from contextlib import ExitStack

import torch

from tests.plain import Plain


def child(module, *names):
    return next(getattr(module, name) for name in names if hasattr(module, name))


class Brute(Plain):
    def __init__(self, name):
        super().__init__(name)
        decoder = self.model.get_decoder()
        self.layers = list(child(decoder, "layers", "h"))
        self.norm = child(decoder, "norm", "ln_f", "final_layer_norm", "final_layernorm", "norm_f")
        self.heads = getattr(self.model.config.get_text_config(), "num_attention_heads", None)

    def attention(self, layer):
        return child(self.layers[layer], "self_attn", "attn", "attention", "self_attention")

    def hook(self, site, layer, edit):
        """`edit` changes a copy of the site's [tokens, d] in place."""

        def edited(value):
            first = (value[0] if isinstance(value, tuple) else value).clone()
            edit(first[0])
            return (first, *value[1:]) if isinstance(value, tuple) else first

        if site == "stage":
            return [*self.layers, self.norm][layer].register_forward_pre_hook(lambda _, given: edited(given))
        if site == "head":
            projection = child(self.attention(layer), "o_proj", "c_proj", "dense")
            return projection.register_forward_pre_hook(lambda _, given: edited(given))
        block = self.layers[layer]
        if hasattr(block, "post_feedforward_layernorm"):
            module = block.post_attention_layernorm if site == "attention" else block.post_feedforward_layernorm
        else:
            module = self.attention(layer) if site == "attention" else block.mlp
        return module.register_forward_hook(lambda _, __, output: edited(output))

    @torch.no_grad()
    def logits(self, inputs, hooks=()):
        with ExitStack() as stack:
            for hook in hooks:
                stack.enter_context(hook)
            return self.model(**inputs, use_cache=False).logits[0, -1]

    def read(self, inputs, sites):
        found = {}
        self.logits(inputs, [self.hook(*site, lambda h, site=site: found.update({site: h.clone()})) for site in sites])
        return found

    def patched(self, inputs, donated, patches):
        """Each patch is (site, layer, head, the recipient's positions, the donor's)."""

        def hook(site, layer, head, ours, theirs):
            def edit(h):
                width = h.shape[1] // (self.heads or 1)
                columns = slice(None) if head is None else slice(head * width, (head + 1) * width)
                h[ours, columns] = donated[site, layer][theirs, columns]

            return self.hook(site, layer, edit)

        return self.logits(inputs, [hook(*patch) for patch in patches])

    def blocked(self, inputs, layers, queries, keys):
        """It needs eager attention, whose mask is always there and additive."""

        def block(_, arguments, keywords):
            mask = keywords["attention_mask"].clone()
            for query in queries:
                mask[:, :, query, keys] = -torch.inf
            return arguments, keywords | {"attention_mask": mask}

        return self.logits(
            inputs, [self.attention(n).register_forward_pre_hook(block, with_kwargs=True) for n in layers]
        )

    def positions_of(self, inputs, text):
        """These tokenizers have a token for each byte."""
        ids = inputs["input_ids"][0].tolist()
        wanted = self.tokenizer.encode(text, add_special_tokens=False)
        start = max(at for at in range(len(ids)) if ids[at : at + len(wanted)] == wanted)
        return list(range(start, start + len(wanted)))

    def image_positions(self, inputs):
        return (inputs["input_ids"][0] == self.model.config.image_token_id).nonzero()[:, 0].tolist()


def assert_cells_match(cells, brute, pair, groups=None, every=1):
    """`groups` gives a group's positions, from a prompt's inputs. Positions are aligned from the end."""
    recipient, donor = brute.inputs(pair["recipient"]), brute.inputs(pair["donor"])
    rows = cells.to_pylist()
    donated = brute.read(donor, {(row["site"], row["layer"]) for row in rows})
    shift = donor["input_ids"].shape[1] - recipient["input_ids"].shape[1]
    ours, theirs = pair["answer_ids"]

    def margin(logits):
        return (logits[theirs] - logits[ours]).item()

    assert abs(rows[0]["recipient"] - margin(brute.logits(recipient))) < 1e-4
    assert abs(rows[0]["donor"] - margin(brute.logits(donor))) < 1e-4
    for row in rows[::every]:
        where = row["where"]
        if where == "last":
            places = [-1], [-1]
        elif where.isdecimal():
            places = [int(where)], [int(where) + shift]
        else:
            places = groups[where](recipient), groups[where](donor)
        expected = margin(brute.patched(recipient, donated, [(row["site"], row["layer"], row["head"], *places)]))
        assert abs(row["value"] - expected) < 1e-4, row
        assert row["flipped"] == (row["value"] > 0 if row["recipient"] < 0 else None)


def branched(model):
    """Whether every shape so far took the fast path."""
    verdicts = model.learnt.get("checked branches", {})
    return bool(verdicts) and all(verdicts.values())
