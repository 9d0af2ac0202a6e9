"""Planted in workers as `sitecustomize`: while a file exists, each picture takes its time.

So a test can be sure that a job is under way when it strikes, and have it end soon afterwards.
"""

import os
import sys
import time

BRAKE = os.path.join(os.path.dirname(__file__), "brake")


def dawdle(event, arguments):
    if event == "open" and type(arguments[0]) is bytes and os.path.exists(BRAKE):
        time.sleep(0.05)


if sys.orig_argv[-1].startswith("worker-"):
    sys.addaudithook(dawdle)
