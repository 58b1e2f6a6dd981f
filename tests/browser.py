"""Pages as headless Chromium builds and draws them."""

import os
import shutil
import subprocess
import tempfile
from contextlib import closing, contextmanager

import pytest
from bs4 import BeautifulSoup

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--hide-scrollbars",
    *["--no-sandbox"] * (os.geteuid() == 0),
]


def program():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    return chromium


def opened(address, screenshot=None, size=(1200, 2400)):
    """The document at a path or a URL."""
    chromium = program()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        options = [f"--user-data-dir={profile}", "--window-size={},{}".format(*size), "--dump-dom"]
        options += [f"--screenshot={screenshot}"] * bool(screenshot)
        url = address if isinstance(address, str) else address.as_uri()
        done = subprocess.run([chromium, *FLAGS, *options, url], capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return BeautifulSoup(done.stdout, "html.parser")


@contextmanager
def driven():
    """A browser that a test can point, touch and type in."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program(), args=FLAGS[1:])
        with closing(browser):
            yield browser


def rows_of(page, id):
    return [
        [" ".join(c.text.split()) for c in r.select("th, td")] for r in page.select(f"#{id} tr")
    ]
