from .knockouts import knockout as knockout
from .protocol import study as study
from .results import Knockout as Knockout
from .results import Study as Study
from .results import Sweep as Sweep
from .sweeps import sweep as sweep
