import re
from pathlib import Path

from docs.recipe_reference import PAGE, render

ROOT = Path(__file__).parents[1]


def test_the_recipe_reference_is_current():
    assert PAGE.read_text(encoding="utf-8") == render(), "run `make docs`"


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
