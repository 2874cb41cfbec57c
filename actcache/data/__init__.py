"""Examples in: records from files, images, and the shapes generator."""

from typing import TYPE_CHECKING

from actcache.runtime.lazy import lazy_exports

if TYPE_CHECKING:
    from actcache.data.shapes import make_shapes as make_shapes
    from actcache.data.variants import make_variants as make_variants

__getattr__, __dir__ = lazy_exports(__name__, {"make_shapes": "shapes", "make_variants": "variants"})
