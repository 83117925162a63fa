import json
import os
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import rlt
from rlt.reporting import browser
from rlt.reporting.parts import PairText, TrialGroup
from rlt.runs.export import export
from rlt.runs.results import Results, Section, select
from rlt.tasks import make_task
from tests.readability import require_readable
from tests.rlt.engine.toys import Copier, copying_pairs, write_pairs

MARKUP = "</script><img src=x onerror=\"document.title='run'\"><!-- & {{ 1 }}"


@pytest.fixture(scope="module")
def chromium():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if program is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def opened(chromium):
    """Opens a run's page on a phone's screen. It must raise no error, fit that width, and ask for no other file."""
    page, requests, errors = chromium.new_page(viewport={"width": 420, "height": 800}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", errors.append)

    def open_page(results):
        page.goto((results.folder / "report.html").absolute().as_uri())
        return page

    yield open_page
    assert page.evaluate("document.documentElement.scrollWidth") <= 420
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    assert not errors
    page.close()


def cells(page, rows):
    return page.locator(rows).evaluate_all("rows => rows.map(row => [...row.cells].map(cell => cell.textContent))")


def solved(text):
    task = make_task("register")
    return task.answers[task.solve(np.array([task.parse(text.replace("\u2502", ""))]))[0, -1]]


def test_the_page_opens_with_the_answer_and_a_true_example(swaps, opened):
    page = opened(swaps)
    assert page.inner_text("h1").endswith("?") and page.inner_text("h1 + p") == swaps.answer
    assert "output state" in swaps.answer and "_" not in swaps.answer
    assert "modulo five" in page.inner_text("#setting") and "132,736 parameters" in page.inner_text("#setting")
    _, recipient, donor, _, *arms = cells(page, "#example tr")
    assert (solved(recipient[1]), solved(donor[1])) == (recipient[2], donor[2])
    said = {arm: answer for arm, answer, _ in arms}
    assert said["The output state is replaced by the donor's."] == donor[2] != recipient[2]
    assert said["The decoder cache is replaced by the donor's."] == said["Nothing is swapped."] == recipient[2]
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 4
    page.click("summary:has-text('interventions')")
    assert page.locator("details[open] td:text-is('all_encoder')").first.is_visible()
    assert page.locator("dt:has-text('[all_encoder]') + dd").first.is_visible()
    assert page.locator("h2").all_inner_texts()[-2:] == ["Checks", "Provenance"]
    assert (swaps.folder / "report.html").stat().st_size < 5_000_000


def test_the_browser_lists_the_trials_behind_a_rate_with_failures_first(swaps, opened):
    page = opened(swaps)
    page.select_option("#trial-section", "Controls")
    page.select_option("#trial-arm", "output_state: noise")
    (row,) = select(swaps.tables["controls"], arm="output_state: noise", subset="all", outcome="recipient")
    assert 0 < row["count"] < 512 and f"in {row['count']} of all 512 trials" in page.inner_text("#trial-counts")
    while page.is_visible("#trial-more"):
        page.click("#trial-more")
    listed = cells(page, "#trial-rows tr")
    assert [said == own for _, own, _, _, said, *_ in listed] == [False] * (512 - row["count"]) + [True] * row["count"]
    assert all(solved(text) == answer for text, answer, *_ in listed)

    page.select_option("#trial-section", "Every channel at every position")
    page.select_option("#trial-arm", "output_state")
    page.select_option("#trial-step", "after 3 of 16 tokens")
    listed = cells(page, "#trial-rows tr")
    assert len(listed) == 16 and "holds only" not in page.inner_text("#trial-counts")
    assert all(donor.split().index("\u2502") == 3 and solved(donor) == said for _, _, donor, _, said, *_ in listed)


def test_a_large_run_shows_some_trials_says_so_and_keeps_text_as_text(tmp_path, opened):
    outcomes = ["donor"] * 2999 + ["other"]
    trials = [
        {"pair": pair, "outcome": outcome, "jointly_correct": True, "answer": MARKUP}
        for pair, outcome in enumerate(outcomes)
    ]
    pairs = {pair: PairText(f"{pair} {MARKUP}", MARKUP, f"{pair} " + "é" * 2000, "b") for pair in range(3000)}
    section = Section(MARKUP, MARKUP, trials=[TrialGroup(MARKUP, MARKUP, "donor", trials, pairs)])
    results = Results(MARKUP, MARKUP, {}, [section], folder=tmp_path)
    export(results)
    assert (tmp_path / "report.html").stat().st_size < 1.1 * browser.MOST_BYTES
    page = opened(results)
    assert page.title() == MARKUP and not page.locator("img").count()
    first, second, *_ = cells(page, "#trial-rows tr")
    assert (first[0], first[4], first[5]) == (f"2999 {MARKUP}", MARKUP, "another answer")
    assert "letters left out" in second[2]
    assert "in 2999 of all 3000" in page.inner_text("#trial-counts") and "holds only" in page.inner_text(
        "#trial-counts"
    )


def test_a_sample_keeps_each_outcome():
    outcomes = ["recipient"] * 90 + ["donor"] * 8 + ["other"] * 2
    trials = [{"outcome": outcome, "jointly_correct": True} for outcome in outcomes]
    kept = [row["outcome"] for row in browser.failures_first(TrialGroup("", "", "donor", trials, {}), 10)]
    assert kept == ["other"] * 2 + ["recipient"] * 4 + ["donor"] * 4


def test_look_is_a_grid_of_steps_by_top_tokens(tmp_path, opened):
    results = rlt.examine(Copier(), "look", prompt="c x ?", top=2, logger="none", out=tmp_path)
    require_readable(results)
    header, *rows = cells(opened(results), ".grid tr")
    assert header == ["step", "rank 1", "rank 2"]
    assert [row[0] for row in rows] == ["after 1 layer", "after 2 layers", "after 3 layers"]
    best = select(results.tables["top_tokens"], rank=1)
    assert [row[1] for row in rows] == [f"{one['token']!r}{one['probability']:.1%}" for one in best]


def test_a_users_own_model_and_arms_are_explained(tmp_path):
    prompts = write_pairs(tmp_path / "pairs.csv", copying_pairs()[:10], "recipient recipient_answer donor donor_answer")
    arms = {"mine": {"channels": ["attention"], "layers": [1], "heads": [2]}}
    results = rlt.examine(Copier(), "swap", prompts=prompts, extra_arms=arms, logger="none", out=tmp_path / "run")
    require_readable(results)
    assert "Heads 1 and 2 of every layer look at the value" in results.opening.setting["The model"]
    said = {one.arm: one.outcome for one in results.opening.example.answers}
    assert said["The attention (only layers 1; heads 2) is replaced by the donor's."] == "donor"
    views = json.loads(browser.browser_data(results))["views"]
    counted = select(results.tables["interventions"], subset="all", arm="mine")
    assert sum((Counter(view["outcomes"]) for view in select(views, arm="mine")), Counter()) == sum(
        (Counter({row["outcome"]: row["count"]}) for row in counted), Counter()
    )
    assert "&lt;b&gt;" in replace(results, title="<b>")._repr_html_()
