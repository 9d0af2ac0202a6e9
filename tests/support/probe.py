"""Functions to use as models. Each call is noted, so a test can count what was computed."""

import os
import time
import zlib


def checksum(image):
    with open(os.environ["PROBE_LOG"], "a") as log:
        log.write(f"{os.getpid()}\n")
    # Shoal does not see this call, as it would `exists`, so removing the file makes no row stale.
    if os.access(os.environ["PROBE_LOG"] + ".slow", os.F_OK):
        time.sleep(0.05)
    return zlib.crc32(image.tobytes())


def with_path(image, path):
    return {"crc": checksum(image), "name": path}
