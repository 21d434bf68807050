"""The code in the README and the manual runs."""

import re
from pathlib import Path

import matplotlib
import pytest

matplotlib.use("agg")
ROOT = Path(__file__).parents[1]


def blocks(path):
    return re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [p.name for p in sorted(ROOT.glob("docs/*.md")) if blocks(p)])
def test_a_page_continues_the_quickstart(page):
    names = {"__name__": "quickstart"}
    for code in blocks(ROOT / "README.md") + blocks(ROOT / "docs" / page):
        exec(code, names)
    assert names["tuner"].history
