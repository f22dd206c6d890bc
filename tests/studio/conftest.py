import pytest

from tests.browser import CHROMIUM, launch_chromium


# Playwright keeps an event loop running on this thread, which must be gone before other modules' tests run.
@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs chromium on PATH")
    with launch_chromium() as launched:
        yield launched
