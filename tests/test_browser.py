import re
import shutil
import signal
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from arena import tournament
from arena.leaderboards.report import build_report
from support import (
    ARENA,
    HOSTILE_NAMES,
    background,
    board_json,
    match,
    program,
    ranked,
    wait_for,
    write_plugin,
)

pytestmark = pytest.mark.slow
FLAGS = ["unconverged", "secret"]
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        path = program("chromium", "chromium-browser", "google-chrome")
        browser = playwright.chromium.launch(executable_path=path, args=QUIET)
        page = browser.new_page(viewport={"width": 1800, "height": 900})
        page.set_default_timeout(120_000)
        expect.set_options(timeout=120_000)
        page.outside = []

        def refuse(route):
            page.outside.append(route.request.url)
            route.abort()

        page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), refuse)
        yield page
        browser.close()


@pytest.fixture
def board():
    """The rows of a tournament whose folder has since been moved."""
    plugin = write_plugin("hers.py", "return z + torch.randn_like(z)", HOSTILE_NAMES[0])
    defenses = ["topk", HOSTILE_NAMES[0]]
    tournament(
        "smoke", defenses=defenses, attacks=["linear"], plugins=[plugin], out="old", serial=True
    )
    shutil.move("old", "arena-out")
    return board_json()


def test_the_printed_link_lands_on_the_ranked_board(page, board):
    with background([*ARENA, "ui", "--no-browser"], "log") as ui:
        page.goto(wait_for(lambda: re.search(r"board: (http\S+)\n", Path("log").read_text()))[1])
        for index, row in enumerate(board):
            line = page.locator(f'[role="row"][row-index="{index}"]')
            expect(line.get_by_text(row["defense"], exact=True)).to_be_visible()
            expect(line.locator('[col-id*="notes"]')).to_be_in_viewport()
            for score in ("rank", "accuracy", "aligned_mse"):
                cell = line.locator(
                    f'[col-id*="metric"][col-id$="{score}"], [col-id="metrics.`{score}`"]'
                ).first
                expect(cell).to_be_in_viewport()
                assert float(cell.inner_text()) == pytest.approx(row[score], abs=1e-4)
        page.get_by_text("Override saved view", exact=True).click()
        page.reload()
        expect(page.locator('[role="gridcell"][col-id$="aligned_mse"]')).to_have_count(len(board))
        everything = page.get_by_text("All matches").get_attribute("href")
        page.get_by_text("topk", exact=True).click()
        server, one = (
            page.url.partition("#")[0],
            page.get_by_text("linear, seed 0").get_attribute("href"),
        )
        page.get_by_text("All its matches").click()
        scored = page.locator('[role="row"] [role="gridcell"][col-id$="aligned_mse"]')
        expect(scored).to_have_count(1)
        page.goto(server + everything)
        expect(scored).to_have_count(len(board))
        page.goto(server + one)
        expect(page.get_by_text("topk vs linear, seed 0").first).to_be_visible()
        page.goto(f"{page.url}/artifacts/reconstructions.png")
        expect(page.locator('img[src^="data:image"], img[src^="blob:"]').last).to_be_visible()
        family = ui.children(recursive=True)
        ui.send_signal(signal.SIGINT)
        assert ui.wait(60) == 0
        assert not any(p.is_running() and p.status() != "zombie" for p in family)
    assert page.outside == []


def test_the_report_opens_offline_and_fits_a_phone(page, board):
    page.context.set_offline(True)
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(Path("arena-out/report.html").absolute().as_uri())
    assert page.locator(".board td.name").all_inner_texts() == [r["defense"] for r in board]
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) == 8
    assert all(widths)
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert page.locator("script").count() == 0
    assert page.outside == []


@pytest.mark.parametrize(("media", "width"), [("screen", 390), ("screen", 1280), ("print", 718)])
def test_no_cell_of_a_long_board_is_out_of_sight_or_broken_mid_word(page, media, width):
    names = [f"bottleneck(channels={i})+gaussian_channel(sigma=0.5)" for i in range(39)]
    played = [
        match(
            name, "refiner(adaptive=false)", 0.001 * (i // 2 + 1 + seed / 9), seed=seed, flags=FLAGS
        )
        for i, name in enumerate(["none", *names])
        for seed in range(3)
    ]
    Path("page.html").write_bytes(build_report(ranked(played), None)["report.html"])
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(media=media)
    page.goto(Path("page.html").absolute().as_uri())
    faults = page.evaluate("""() => [...document.querySelectorAll(".board td")].flatMap(cell => {
        const outside = cell.textContent && cell.getBoundingClientRect().right > innerWidth;
        const hidden = cell.textContent && !cell.offsetWidth;
        const words = node => [...(node.data ?? "").matchAll(/\\w+/g)];
        const broken = [...cell.childNodes].some(node => words(node).some(word => {
            const range = new Range();
            range.setStart(node, word.index);
            range.setEnd(node, word.index + word[0].length);
            return range.getClientRects().length > 1;
        }));
        return outside || hidden || broken ? [cell.textContent] : [];
    })""")
    assert faults == []
    assert page.locator(".board tbody tr").count() == 40
    assert page.evaluate("document.documentElement.scrollWidth") <= width
