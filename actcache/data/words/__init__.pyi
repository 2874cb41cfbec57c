from .generation import generate as generate
from .lists import coverage as coverage
from .lists import make_vocabulary as make_vocabulary
from .lists import read_words as read_words
from .mining import mine as mine
from .passages import check as check
