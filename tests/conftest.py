import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def shared_data():
    """Real data and reference values that are not distributed with rankpick."""
    directory = ROOT.parent / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("../shared/data is not beside this checkout")
    return directory


@pytest.fixture(scope="module")
def browser():
    """A Playwright Chromium."""
    if not (executable := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)
