import pytest

from tests.support.browser import chromium


@pytest.fixture(scope="session")
def browser():
    with chromium() as made:
        yield made


@pytest.fixture
def page(browser, tmp_path, monkeypatch):
    """A page whose scripts must not fail, break its policy, or ask anything of another host."""
    monkeypatch.chdir(tmp_path)
    made, faults = browser.new_page(viewport={"width": 1280, "height": 800}), []
    own = "http://127.0.0.1:", "blob:http://127.0.0.1:", "data:", f"file://{tmp_path}"
    made.on("pageerror", lambda error: faults.append(error))
    made.on("dialog", lambda dialog: faults.append(dialog.message))
    made.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
    made.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
    yield made
    made.close()
    assert not faults
