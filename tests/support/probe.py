"""Functions to use as models. Each call is noted, so a test can count what was computed."""

import os
import time
import zlib


def checksum(image):
    with open(os.environ["PROBE_LOG"], "a") as log:
        log.write(f"{os.getpid()}\n")
    if os.path.exists(os.environ["PROBE_LOG"] + ".slow"):
        time.sleep(0.05)
    return zlib.crc32(image.tobytes())


def with_path(image, path):
    return {"crc": checksum(image), "name": path}
