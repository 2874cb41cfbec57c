"""Run the named benchmarks, or all: python -m benchmarks [variants] [unrelated] [mixed] [scale] [loss]"""

import sys

from benchmarks.extraction import mixed, unrelated, variants
from benchmarks.harness import describe_machine
from benchmarks.loss import loss
from benchmarks.scale import scale

BENCHMARKS = {benchmark.__name__: benchmark for benchmark in (variants, unrelated, mixed, scale, loss)}

if sys.argv[1:] and not BENCHMARKS.keys() >= set(sys.argv[1:]):
    sys.exit(__doc__)
describe_machine()
for name in sys.argv[1:] or BENCHMARKS:
    BENCHMARKS[name]()
