"""Planted in converters as `sitecustomize`: int8 is used even where it is not faster.

So no test depends on how fast the machine is.
"""

import sys

if sys.orig_argv[-1].startswith("converter"):
    from shoal.vision.prepare import quantisation

    quantisation.LEAST_SPEEDUP = 0
