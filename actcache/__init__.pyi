from . import data as data
from . import heads as heads
from . import lenses as lenses
from . import patching as patching
from .data import words as words
from .extraction.extract import extract as extract
from .extraction.extract import preview as preview
from .model import Model as Model
from .model import load_model as load_model
from .runtime.errors import ActcacheError as ActcacheError
from .store.cache import Cache as Cache
from .store.cache import copy as copy
from .store.cache import open as open
from .store.verify import verify as verify
from .tracing.interventions import ablate as ablate
from .tracing.interventions import patch as patch
from .tracing.interventions import recovery as recovery
from .tracing.interventions import steer as steer
from .tracing.interventions import swap as swap

__version__: str
