"""The page in headless Chromium. It needs `pip install playwright`, and `chromium` on the PATH."""

import re
import shutil

import pytest
import torch
from support.pages import HOSTILE, hostile_function, in_regions, warmed

import ostinato

pytestmark = pytest.mark.slow

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or pytest.skip("chromium is not on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens HTML offline. The test fails if the page logs an error or asks for anything else."""
    page = browser.new_page(viewport={"width": 1400, "height": 900}, offline=True)
    path, faults = tmp_path / "page.html", []
    page.on("pageerror", faults.append)
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))

    def visit(html):
        path.write_text(html)
        page.goto(path.as_uri())
        return page

    yield visit
    page.close()
    assert not faults


def layer(x, w):
    y = x @ w
    z = y.softmax(1)
    return torch.linalg.det(z)


def chosen(page, pane):
    return page.locator(f"#{pane} .chosen").all_inner_texts()


def test_source_graph_and_kernels_are_linked_by_line(visit):
    args = torch.randn(8, 8), torch.randn(8, 8)
    page = visit(warmed(layer, *args).explain(*args).html())
    page.locator("#source .row", has_text="y = x @ w").click()
    assert "aten.mm" in chosen(page, "graph")[0]
    assert "matmul" in chosen(page, "kernels")[0]
    assert "after matmul over 8" in page.inner_text("#code")
    page.keyboard.press("ArrowDown")
    assert "softmax" in chosen(page, "graph")[0]
    page.locator("#kernels .row", has_text="linalg_det").click()
    assert "return torch.linalg.det(z)" in chosen(page, "source")[0]
    assert " us" in page.inner_text("#headline")
    page.locator("#arena").click(position={"x": 2, "y": 20})
    assert "y = x @ w" in chosen(page, "source")[0]
    page.fill("#guards-filter", "w is")
    assert "w is a Tensor f32[8, 8]" in page.locator("#guards .row").all_inner_texts()


@pytest.mark.parametrize("in_notebook", [False, True])
def test_user_text_stays_text(visit, tmp_path, in_notebook):
    explanation = warmed(hostile_function(tmp_path), torch.ones(3), HOSTILE).explain()
    page = visit(explanation._repr_html_()).frames[1] if in_notebook else visit(explanation.html())
    assert page.inner_text("#name") == HOSTILE
    assert HOSTILE in page.inner_text("#source")
    assert page.locator("img").count() == 0


def test_a_refusal_leads_to_its_line(visit):
    def noisy(x):
        print(end="")
        return x + 1

    with pytest.warns(ostinato.EagerWarning):
        page = visit(warmed(noisy, torch.ones(3)).explain().html())
    page.locator("#events li", has_text="ran eagerly").click()
    assert 'print(end="")' in chosen(page, "source")[0]


def test_ten_thousand_nodes_make_few_elements_and_can_be_scrolled(visit):
    def long(x, w):
        for _ in range(2500):
            x = (x @ w).tanh() * 0.5 + x
        return x.cumsum(0)

    args = torch.randn(4, 4), torch.randn(4, 4)
    page = visit(warmed(long, *args).explain(*args).html())
    assert page.inner_text("#graph-count") == "10,001 nodes"
    page.locator("#source .row", has_text="return x.cumsum(0)").click()
    assert "aten.cumsum" in chosen(page, "graph")[0]
    assert page.locator("#graph .chosen").is_visible()
    assert page.locator("*").count() < 1000


def test_a_line_of_a_region_leads_to_its_graph(visit):
    page = visit(in_regions().explain().html())
    for text, operator in (("y.softmax(1)", "softmax"), ("cumsum(0)", "aten.sin")):
        row = page.locator("#source .row", has_text=text)
        assert row.locator(".tag").inner_text() in ("R1", "R2")
        row.click()
        assert operator in chosen(page, "graph")[0]
    page.locator("#regions li", has_text="calls print()").click()
    assert re.search(r'\d+%\s*print\(end=""\)', chosen(page, "source")[0])
