"""Driving Chromium, and a `shoal view` for it to look at."""

import json
import shutil
from contextlib import contextmanager

from tests.support.processes import running

# No name resolves, so nothing that the browser does by itself can leave this machine.
_FLAGS = (
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("google-chrome")
    assert path, "install Chromium, as with: apt-get install chromium"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=list(_FLAGS))
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def viewing(results, *options, env=None):
    """Yield the URL and the process of the command."""
    with running("view", results, "--no-open", *options, env=env) as process:
        line = process.stdout.readline()
        assert "url" in line, line + process.stderr.read()
        yield json.loads(line)["url"], process
