from . import words as words
from .pairs import make_pairs as make_pairs
from .shapes import make_shapes as make_shapes
from .variants import make_variants as make_variants
