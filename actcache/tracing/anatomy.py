"""Find a model's parts by structure: its decoder, layers and final norm, and what each layer adds to the residual."""

from typing import Any, NamedTuple

from torch import nn

from actcache.runtime.errors import unsupported

# In each list, the first name that a layer has. Gemma normalises an update before adding it.
ATTENTION = ("self_attn", "attn", "attention", "self_attention")
MLP = ("mlp", "feed_forward")
SANDWICH_NORMS = ("post_attention_layernorm", "post_feedforward_layernorm")
OUTPUT_PROJECTION = ("o_proj", "c_proj", "dense", "out_proj")


class Anatomy(NamedTuple):
    """The paths of the parts within the model."""

    decoder: str
    layers: str
    norm: str


def find_anatomy(module: Any, layers: int) -> Anatomy:
    decoder = module.get_decoder()
    paths = {child: path for path, child in module.named_modules()}
    stacks = [child for child in decoder.children() if isinstance(child, nn.ModuleList) and len(child) == layers]
    norms = [child for child in decoder.children() if "norm" in type(child).__name__.lower()]
    if len(stacks) != 1 or not norms:
        raise unsupported(module, f"its decoder is not one list of {layers} layers and a final norm")
    return Anatomy(paths[decoder], paths[stacks[0]], paths[norms[-1]])


class LayerParts(NamedTuple):
    """Paths within one layer. Each is None if the layer has no such part, as a recurrent one has no heads."""

    attention: str | None
    mlp: str | None
    """These two give the updates as their outputs."""
    output_projection: str | None
    """Its input is the heads' outputs, side by side."""

    @property
    def softmax_attention(self) -> str | None:
        return self.output_projection and self.output_projection.rpartition(".")[0]

    @property
    def normalises_attention(self) -> bool:
        """Whether a norm stands between the output projection and the residual."""
        return self.attention in SANDWICH_NORMS


def find_layer_parts(layer: nn.Module) -> LayerParts:
    attention = _first_child(layer, ATTENTION)
    projection = attention and _first_child(layer.get_submodule(attention), OUTPUT_PROJECTION)
    projection = projection and f"{attention}.{projection}"
    if _first_child(layer, SANDWICH_NORMS[1:]):
        return LayerParts(SANDWICH_NORMS[0], SANDWICH_NORMS[1], projection)
    return LayerParts(attention or _first_child(layer, ("linear_attn",)), _first_child(layer, MLP), projection)


def find_tower(module: Any) -> str | None:
    """The path of the vision tower."""
    tower = module.get_encoder(modality="image")
    return next((path for path, child in module.named_modules() if child is tower and path), None)


def _first_child(module: nn.Module, names: tuple[str, ...]) -> str | None:
    children = dict(module.named_children())
    return next((name for name in names if name in children), None)
