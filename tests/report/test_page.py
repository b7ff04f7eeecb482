"""The HTML report, in Chromium."""

import shutil

import pytest
from support.sample_reports import MARKUP, everything, saying

from instep.report import Location, Report, excerpts, html

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")

# The lowest contrast, as WCAG defines it, between any text and the colours that lie under it.
LOWEST_CONTRAST = """() => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
  const light = colours => {
    for (const colour of colours) { pen.fillStyle = colour; pen.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map(v => ((v / 255 + .055) / 1.055) ** 2.4);
    return .2126 * r + .7152 * g + .0722 * b + .05;
  };
  const under = node => node ? [...under(node.parentElement), getComputedStyle(node).backgroundColor] : [];
  const hasText = node => [...node.childNodes].some(child => child.nodeType == 3 && child.data.trim());
  return Math.min(...[...document.querySelectorAll("body *")].filter(hasText).map(node => {
    const ratio = light(under(node)) / light([getComputedStyle(node).color]);
    return Math.max(ratio, 1 / ratio);
  }));
}"""


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs Chromium on the PATH, such as Debian's package `chromium`")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def show(browser, tmp_path):
    file, requests = tmp_path / "report.html", []

    def open_page(report, scheme="light", width=1100):
        html.write(report, file)
        page = browser.new_page(color_scheme=scheme, viewport={"width": width, "height": 700}, offline=True)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(file.as_uri())
        return page

    yield open_page
    assert set(requests) == {file.as_uri()}
    for context in browser.contexts:
        context.close()


@pytest.mark.parametrize(("scheme", "width"), [("light", 1100), ("dark", 1100), ("light", 400)])
def test_1024_ranks_stay_readable(show, tmp_path, scheme, width):
    page = show(everything(ranks=1024, layers=600), scheme, width)
    assert page.inner_text("h1") == "2 errors found" and page.locator("h1").bounding_box()["y"] < 100
    assert page.inner_text(".blamed mark") == "valid.any()"
    assert [each.strip() for each in page.locator(".split tr:not(.head) th").all_inner_texts()] == [
        "ranks 0, 2-1023",
        "rank 1",
    ]
    assert (page.locator(".split .grid i").count(), page.get_attribute(".split .grid .c1", "title")) == (1024, "rank 1")
    assert "rank 1023, worker 1" in page.inner_text(".seen") and "guilty.norm" in page.inner_text(".errors")
    size = page.evaluate("[document.documentElement.scrollWidth, document.documentElement.scrollHeight]")
    assert size[0] == width and size[1] < 4000
    assert page.evaluate(LOWEST_CONTRAST) >= 4.5
    assert (page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(15, 19, 25)") == (scheme == "dark")
    assert (tmp_path / "report.html").stat().st_size < 250_000


def test_a_few_ranks_get_a_lane_each(show):
    page = show(everything(ranks=4))
    assert page.locator(".split .branch").all_inner_texts() == ["True", "False", "True", "True"]
    assert page.locator(".seen .notes").all_inner_texts() == [""] * 4 + ["24 samples shared"] * 4
    rounding, fault = (page.locator(".axis .double").nth(row).bounding_box()["x"] for row in (1, 3))
    assert rounding + 200 < fault


def test_the_users_text_stays_text(show):
    page = show(saying(MARKUP))
    assert page.locator("script, img").count() == 0 and page.title() != "run"
    for part in ("h2", ".path", ".here td", ".remark", ".details", ".fix", ".split", ".errors th[title]", "section"):
        assert "[bold red] {{ 7*7 }} \\x1b[2J\\u202e" in page.locator(part).first.inner_text()


def test_a_clean_report(show):
    assert show(Report(command="check", passed=["rng"])).inner_text("h1") == "No error found"


def test_nearby_lines_share_an_excerpt_unless_they_are_of_two_versions():
    first = Location("t.py", 2, "", "b", None, ("",), ("c",))
    near, other = (Location("t.py", 3, "", text, None, ("b",), ("d",)) for text in "cx")
    merged, apart = excerpts.of([first, other, near])
    assert [(row.number, row.text, row.locations) for row in merged.rows] == [
        (2, "b", [first]),
        (3, "c", [near]),
        (4, "d", []),
    ]
    assert apart.locations == [other]
