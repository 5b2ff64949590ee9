"""The page in headless Chromium. It needs `pip install playwright`, and `chromium` on the PATH."""

import re
import runpy
import shutil

import pytest
import torch
from support import hot_spots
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
    page = browser.new_page(viewport={"width": 1280, "height": 800}, offline=True)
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
    return torch.linalg.eigvalsh(z)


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
    page.locator("#kernels .row", has_text="linalg_eigh").click()
    assert "return torch.linalg.eigvalsh(z)" in chosen(page, "source")[0]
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


@pytest.fixture
def show(visit, monkeypatch):
    """Opens the page of one of `hot_spots`, with supplied times."""
    hot_spots.supply_times(monkeypatch)

    def show(program):
        wrapper, args = program()
        return visit(wrapper.explain(*args).html())

    return show


def row_of(page, pane, text):
    return page.locator(f"#{pane} .row", has_text=text).first


def cells(row):
    """The texts of a row's cells, without its own."""
    return [text.strip() for text in row.locator("span:not(.text)").all_inner_texts()]


def current(page, pane):
    return page.inner_text(f"#{pane} .current .text").strip()


def is_in_view(row):
    """Whether the whole row lies within its list, and within the window or frame."""
    return row.evaluate("""row => {
        const [own, list] = [row, row.closest(".list, ul")].map(x => x.getBoundingClientRect());
        return own.top >= list.top && own.bottom <= Math.min(list.bottom, innerHeight);
    }""")


def test_a_product_s_time_goes_to_its_line_and_not_to_those_fused_into_it(show):
    page = show(hot_spots.convolutions)
    assert re.match(r"6\d% of the time goes to hot_spots.py:\d+", page.inner_text("#hot-spot"))
    assert page.inner_text("#hot-spot code") == current(page, "source") == "y = big(x)"
    assert cells(row_of(page, "source", "y = big(x)"))[1:] == cells(row_of(page, "kernels", ""))[1:]
    assert cells(row_of(page, "source", "y.relu()"))[1:] == ["", "fused"]
    row_of(page, "source", "y.relu()").click()
    assert current(page, "kernels").startswith("convolution 2x8x64")


def test_each_step_has_its_own_time(show):
    page = show(hot_spots.exponentials)
    assert cells(row_of(page, "source", "x * 1000"))[1:] == ["95%", "10.8 ms"]
    assert cells(row_of(page, "source", "x * 1e-9"))[1:] == ["5%", "600.0 us"]
    page.uncheck("#slowest")
    calls = page.locator("#kernels .row", has_text="matrix_exp").all()
    assert [cells(row)[2] for row in calls] == ["10.8 ms", "600.0 us"]


def test_repeated_kernels_are_totalled_with_counts_and_shares(show):
    page = show(hot_spots.recurrent)
    assert page.inner_text("#hot-spot code") == "h = (h @ w).tanh()"
    totals = [cells(row)[:2] for row in page.locator("#kernels .row").all()]
    assert totals == [["100\N{MULTIPLICATION SIGN}", "95%"], ["1\N{MULTIPLICATION SIGN}", "5%"]]
    page.uncheck("#slowest")
    row_of(page, "source", "return h @ head").click()
    assert cells(page.locator("#kernels .current"))[0] == "101"


def test_slowest_first_scrolls_to_the_top(visit):
    def many(x):
        return [x[:size].sin() for size in range(20, 80)]

    x = torch.ones(80)
    page = visit(warmed(many, x).explain(x).html())
    page.uncheck("#slowest")
    page.locator("#kernels").evaluate("list => { list.scrollTop = 600; }")
    page.check("#slowest")
    assert page.locator("#kernels").evaluate("list => list.scrollTop") == 0


def test_a_line_opens_its_slowest_kernel(show):
    def widening():
        args = torch.ones(4, 4), torch.ones(4, 8), torch.ones(8, 64)
        return warmed(lambda x, a, b: x @ a @ b, *args), args

    page = show(widening)
    for is_sorted in (True, False):
        page.set_checked("#slowest", is_sorted)
        row_of(page, "kernels", "matmul 4x8 ").click()
        row_of(page, "source", "x @ a @ b").click()
        assert current(page, "kernels") == "matmul 4x64 over 8"
        assert "over 8" in page.inner_text("#code")


def test_a_line_has_its_forward_and_backward_and_a_return_has_nothing(show):
    page = show(hot_spots.training)
    assert cells(row_of(page, "source", "hot_spots.py"))[1:] == ["share", "forward", "backward"]
    assert all(cells(row_of(page, "source", "hidden = first(x)")))
    assert "is the backward" in page.inner_text("#headline")
    assert cells(row_of(page, "source", "return loss.detach()"))[1:] == ["", "", ""]
    row_of(page, "source", "return loss.detach()").click()
    assert not chosen(page, "kernels") and "No kernel" in page.inner_text("#code")


def test_a_backward_outside_the_function_is_among_the_kernels(visit):
    wrapper, x = ostinato.jit(torch.nn.Linear(8, 8)), torch.ones(4, 8)
    for _ in range(5):
        wrapper(x).sum().backward()
    page = visit(wrapper.explain(x).html())
    assert "The only line" in page.inner_text("#hot-spot")
    row_of(page, "kernels", "backward matmul").click()
    assert "of backward 1" in page.inner_text("#kernel-figures")
    page.uncheck("#slowest")
    assert page.locator("#kernels .file").all_inner_texts() == ["forward", "backward 1"]
    assert current(page, "kernels").startswith("backward matmul")


def test_the_side_of_a_branch_that_the_arguments_take_has_times(show):
    page = show(hot_spots.both_sides)
    assert page.inner_text("#hot-spot code") == "return x @ x"
    assert "the condition is True" in page.inner_text("#apart")
    page.select_option("#recording", index=1)
    assert "the arguments given go to recording 1" in page.inner_text("#headline")
    assert page.locator("#hot-spot").is_hidden()


def test_recordings_have_the_text_s_numbers_and_labels_and_the_reason_for_fixed_sizes(visit):
    wrapper, args = hot_spots.unshared_sizes()
    text = wrapper.explain(*args)
    page = visit(text.html())
    titles = page.locator("#recording option").all_inner_texts()
    assert titles == re.findall(r"^(Recording \d.*)\.$", text, re.MULTILINE)
    assert page.inner_text("#recording option:checked").startswith("Recording 2 (x: f32[3, 4])")
    assert re.search("Sizes that keep changing.*(?=\\.)", text)[0] in page.inner_text("#events")


@pytest.mark.parametrize("program", [hot_spots.refused, hot_spots.unshared_sizes])
def test_in_a_notebook_refusals_and_misses_come_first_with_their_file(visit, program):
    wrapper, args = program()
    text = wrapper.explain(*args)
    frame = visit(text._repr_html_()).frames[1]
    assert frame.inner_text("#verdict") == text.splitlines()[0]
    assert not re.search("give explain|recordings agree", frame.inner_text("body"))
    events = frame.locator("#events li").all()
    assert events and all("hot_spots.py:" in event.inner_text() for event in events)
    assert is_in_view(events[0])
    assert events[0].bounding_box()["y"] < frame.locator("#source").bounding_box()["y"]


def test_arrow_keys_go_on_from_a_choice_made_in_another_pane(show):
    page = show(hot_spots.convolutions)
    row_of(page, "graph", "aten.add").click()
    page.locator("#source").press("ArrowDown")
    assert current(page, "source") == "y = y.relu()"
    page.locator("#graph").press("ArrowDown")
    assert "aten.convolution" in current(page, "graph")
    page.locator("#kernels").press("ArrowUp")
    assert current(page, "source") == "y = big(x)"
    page.locator("#arena").click(position={"x": 2, "y": 20})
    page.keyboard.press("ArrowUp")
    assert current(page, "source") == "return small(y)"
    page.click("#hot-spot")
    page.keyboard.press("ArrowDown")
    assert current(page, "source") == "y = norm(y)"


@pytest.mark.parametrize("in_notebook", [False, True])
def test_a_long_hot_line_far_down_is_seen_whole(visit, monkeypatch, tmp_path, in_notebook):
    hot_spots.supply_times(monkeypatch)
    hot = f"    {'long_name_' * 14} = x @ x"
    lines = ["def f(x):", *["    x = x + 1"] * 60, hot, f"    return {'long_name_' * 14}"]
    (tmp_path / "long.py").write_text("\n".join(lines))
    x = torch.ones(64, 64)
    text = warmed(runpy.run_path(str(tmp_path / "long.py"))["f"], x).explain(x)
    page = visit(text._repr_html_()).frames[1] if in_notebook else visit(text.html())
    assert current(page, "source") == hot.strip() and is_in_view(page.locator("#source .current"))
    for box in ("#source", "html"):
        assert page.locator(box).evaluate("box => box.scrollWidth <= box.clientWidth")


#: Gives each text with its colour, and each colour that may lie behind it, bars included.
COLOURS = """() => [...document.querySelectorAll("body *:not(script, option)")]
    .filter(x => x.checkVisibility() && [...x.childNodes].some(n => n.data?.trim()))
    .flatMap(x => {
        const [found, solid] = [[], /rgb\\(.*?\\)/g];
        for (let at = x; ; at = at.parentElement) {
            const style = getComputedStyle(at);
            found.push(...style.backgroundImage.match(solid) ?? []);
            if (style.backgroundColor.match(solid)) {
                found.push(style.backgroundColor);
                return found.map(behind => [x.textContent, getComputedStyle(x).color, behind]);
            }
        }
    })"""


def contrast(*colours):
    """The ratio of two colours' relative luminances, as WCAG 2 defines it."""

    def luminance(colour):
        parts = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
        linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in parts]
        return sum(weight * c for weight, c in zip((0.2126, 0.7152, 0.0722), linear))

    dark, light = sorted(map(luminance, colours))
    return (light + 0.05) / (dark + 0.05)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_and_marks_meet_wcag_aa(show, visit, scheme):
    assert contrast("rgb(0, 0, 0)", "rgb(255, 255, 255)") == pytest.approx(21)

    def check(page, line):
        page.emulate_media(color_scheme=scheme)
        row_of(page, "source", line).click()
        texts = page.evaluate(COLOURS)
        assert len(texts) > 40 and not [each for each in texts if contrast(*each[1:]) < 4.5]
        style = "(row, name) => getComputedStyle(row)[name]"
        mark = page.locator("#source .chosen").evaluate(style, "boxShadow")
        for beside in ("#source .chosen", "#source-pane"):
            assert contrast(mark, page.locator(beside).evaluate(style, "backgroundColor")) >= 3

    check(show(hot_spots.convolutions), "y.relu()")
    check(show(hot_spots.exponentials), "x * 1000")
    regions = visit(in_regions().explain().html())
    check(regions, "y.softmax(1)")
    check(regions, 'print(end="")')
