"""The pages that need a framework."""

import pytest
from support.pages import PAGES, needs_framework, run_page


@pytest.mark.parametrize("page", list(filter(needs_framework, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, scripts):
    run_page(page, scripts)
