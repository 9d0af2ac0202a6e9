"""Planted in workers as `sitecustomize`: they note each picture that they open."""

import os
import sys


def note(event, arguments):
    if event == "open" and type(arguments[0]) is bytes and arguments[0].endswith(b".jpg"):
        os.write(diary, b".")


if sys.orig_argv[-1].startswith("worker-"):
    diary = os.open(os.environ["DIARY"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    sys.addaudithook(note)
