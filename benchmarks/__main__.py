"""Run the named benchmarks, or all: python -m benchmarks [NAME]..."""

import sys

from benchmarks.commands import commands
from benchmarks.extraction import mixed, unrelated, variants
from benchmarks.harness import describe_machine
from benchmarks.laya import laya
from benchmarks.loss import loss
from benchmarks.patching import patching
from benchmarks.ranks import ranks
from benchmarks.replies import replies
from benchmarks.scale import scale
from benchmarks.size import size
from benchmarks.template import template, template_scale

EXTRACTION = (variants, unrelated, mixed, replies, size, scale, ranks)
BENCHMARKS = {each.__name__: each for each in (*EXTRACTION, patching, loss, template, template_scale, laya, commands)}

if sys.argv[1:] and not BENCHMARKS.keys() >= set(sys.argv[1:]):
    sys.exit(f"{__doc__}\nThe names are {', '.join(BENCHMARKS)}.")
describe_machine()
for name in sys.argv[1:] or BENCHMARKS:
    BENCHMARKS[name]()
