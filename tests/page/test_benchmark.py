import re
import runpy

from tests.conftest import ROOT


def test_the_benchmark_sees_every_token_drawn(browser):
    measure = runpy.run_path(str(ROOT / "scripts/time_page.py"))["measure"]
    assert re.fullmatch(r"\| mixed( \| \d+ ms){4} \|", measure(browser, "mixed", 300, 1000))
