from . import words as words
from .shapes import make_shapes as make_shapes
from .variants import make_variants as make_variants
