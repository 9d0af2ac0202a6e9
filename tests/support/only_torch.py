"""Planted in converters as `sitecustomize`: OpenVINO fails, so PyTorch is the engine."""

import sys

if sys.orig_argv[-1].startswith("converter"):
    from shoal.vision.prepare import conversion

    def refuse(*_):
        raise ValueError("this is a rehearsal for a GPU")

    conversion.convert = refuse
