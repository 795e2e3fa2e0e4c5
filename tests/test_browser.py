import os
import re
import shutil
import signal
import subprocess
import tarfile
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from arena import tournament
from arena.cli.main import main
from arena.leaderboards.pages.report import Report
from arena.leaderboards.pages.saving import save_reports
from arena.leaderboards.reference.board import OURS, load_references
from arena.plugins import registry
from support import (
    ARENA,
    HOSTILE_NAMES,
    ROOT,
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
TRACKS = ["activations", "training", "watched", "forged", "classes"]
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        path = program("chromium", "chromium-browser", "google-chrome")
        browser = playwright.chromium.launch(executable_path=path, args=QUIET)
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.set_default_timeout(120_000)
        expect.set_options(timeout=120_000)
        page.outside = []

        def refuse(route):
            page.outside.append(route.request.url)
            route.abort()

        page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), refuse)
        yield page
        browser.close()


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """A tournament on every track, with two seeds."""
    folder = tmp_path_factory.mktemp("played")
    plugin = write_plugin(folder / "hers.py", "return z + torch.randn_like(z)", HOSTILE_NAMES[0])
    with registry.setting_aside():
        tournament(
            "smoke",
            defenses=["topk", HOSTILE_NAMES[0]],
            attacks=["refiner", "sdar", "fsha", "gmi"],
            seeds=2,
            plugins=[plugin],
            out=folder / "old",
            serial=True,
        )
    return shutil.move(folder / "old", folder / "moved")


@pytest.fixture
def board(played):
    """Its first track's rows, in a folder that is not where it was played."""
    shutil.copytree(played, "arena-out")
    return board_json()


def cells(place, metric):
    return place.locator(f'[role="gridcell"][col-id="metrics.`{metric}`"]')


def assert_ranked(page, board, score="aligned_mse"):
    """MLflow's rows are in the board's order, with their ranks, accuracies and scores in sight."""
    for index, row in enumerate(board):
        name = page.locator(f'[role="row"][row-index="{index}"] [col-id*="Run Name"] a')
        expect(name).to_be_in_viewport()
        if row["rank"] and not row["tied"]:
            title, accuracy, shown = name.inner_text().split(" · ")
            assert title.startswith(f"{row['rank']}. ") and title.endswith(row["defense"])
            assert ("OVER BUDGET" in title) == (row["status"] == "over_budget")
            assert accuracy == f"{row['accuracy']:.1%}"
            value = float(shown.rstrip("%")) / (100 if "%" in shown else 1)
            assert value == pytest.approx(row[score], rel=0.06)
    expect(page.locator('[role="gridcell"][col-id*="score"]')).to_have_count(len(board))


def follow(page, text):
    """MLflow opens a description's links in new tabs."""
    address = page.get_by_role("link", name=text, exact=True).evaluate("link => link.href")
    page.goto("about:blank")
    page.goto(address)


def fits(page, width):
    return page.evaluate("document.documentElement.scrollWidth") <= width


def assert_whole(page, width):
    """Every link leads to a file, every picture shows, and nothing is wider than the screen."""
    page.wait_for_load_state()
    links = page.locator("a:not([href^=http])").evaluate_all("all => all.map(a => a.pathname)")
    assert links and all(Path(unquote(link)).is_file() for link in links)
    assert all(page.evaluate("[...document.images].map(image => image.naturalWidth)"))
    assert fits(page, width)


def status(address, *options, user=None):
    command = [program("curl"), "-q", "-s", "--noproxy", "*", "-o", os.devnull, *options, address]
    command += ["-w", "%{http_code}"]
    return int(subprocess.run(command, capture_output=True, user=user, cwd="/").stdout)


def assert_private(ui, link, opened, picture):
    """Without the token nobody gets anything, and the token is nowhere for others to read."""
    parts = urlsplit(link)
    (token,), server = parse_qs(parts.query)["token"], f"http://{parts.netloc}"
    run = re.search(r"runs/(\w+)", picture)[1]
    other = "nobody" if os.getuid() == 0 else None
    for path, *options in (
        ["/"],
        ["/health"],
        ["/static-files/manifest.json"],
        [f"/get-artifact?run_id={run}&path=reconstructions.png"],
        [f"/api/2.0/mlflow/runs/get?run_id={run}"],
        ["/ajax-api/2.0/mlflow-artifacts/artifacts"],
        ["/graphql", "-H", "Content-Type: application/json", "-d", '{"query": "{__typename}"}'],
    ):
        assert status(server + path, *options, "-b", f"arena-ui-{parts.port}={token}") == 200, path
        assert status(server + path, *options, user=other) == 403, path
    family = [ui, *ui.children(recursive=True)]
    sockets = [one for process in family for one in process.net_connections()]
    assert [one.laddr for one in sockets if one.status == "LISTEN"] == [("127.0.0.1", parts.port)]
    assert token not in opened + str([process.cmdline() for process in family])
    files = [path for path in Path.cwd().rglob("*") if path.is_file()]
    holders = {path: path.stat().st_mode for path in files if token.encode() in path.read_bytes()}
    own = [Path("log"), Path("arena-out/mlflow-links", str(os.getuid()))]
    assert set(holders) == {*map(Path.absolute, own), Path(unquote(urlsplit(opened).path))}
    assert not any(mode & 0o077 for mode in holders.values())


def test_the_link_lands_on_the_ranked_board_which_nobody_else_sees(page, board):
    # This browser only notes its command line.
    Path("browser").write_text('#!/bin/sh\necho "$@" >draft && mv draft opened\n')
    Path("browser").chmod(0o700)
    Path("log").touch()
    Path("log").chmod(0o644)
    with background([*ARENA, "ui"], "log", env=os.environ | {"BROWSER": "./browser"}) as ui:
        wait_for(lambda: Path("opened").exists() or ui.poll() is not None)
        link = re.search(r"board: (http\S+)\n", Path("log").read_text())[1]
        opened = Path("opened").read_text().strip()
        page.goto(opened)
        assert_ranked(page, board)
        for question in ("use", "training"):
            expect(cells(page, f"recovered_in_{question}").first).to_be_in_viewport()
        assert page.url.partition("#")[0] == link.partition("?")[0]
        assert page.evaluate("document.cookie.includes('arena')") is False
        page.context.clear_cookies()
        # As printed, as pasted, and by the breadcrumb.
        for address in (link, page.url, page.url.partition("?")[0]):
            page.goto("about:blank")
            page.goto(address)
            assert_ranked(page, board)
        for track in (*TRACKS[1:], TRACKS[0]):
            follow(page, f"{track} track")
            expect(page.get_by_text(f"smoke {track} board").first).to_be_visible()
            score = "recognition" if track == "classes" else "aligned_mse"
            assert_ranked(page, board_json("--track", track), score)
        page.reload()
        assert_ranked(page, board)
        everything = page.get_by_role("link", name="All matches").get_attribute("href")
        page.get_by_role("link", name="topk ·").click()
        page.get_by_text("Show more").first.click()
        expect(page.get_by_text("the strongest attack")).to_have_count(2)
        expect(page.locator('img[src*="curves.png"]')).not_to_have_js_property("naturalWidth", 0)
        page.go_back()
        assert_ranked(page, board)
        page.go_forward()
        server, one = (
            page.url.partition("#")[0],
            page.get_by_text("refiner, seed 0").get_attribute("href"),
        )
        follow(page, "All its matches")
        scored = cells(page, "aligned_mse")
        expect(scored).to_have_count(2)
        page.goto(server + everything)
        expect(scored).to_have_count(2 * len(board))
        page.goto(server + one)
        expect(page.get_by_text("topk vs refiner, activations, seed 0").first).to_be_visible()
        page.goto(f"{page.url}/artifacts/reconstructions.png")
        picture = page.get_by_role("img", name="reconstructions.png")
        expect(picture).to_be_visible()
        expect(picture).not_to_have_js_property("naturalWidth", 0)
        assert_private(ui, link, opened, picture=page.url)
        family = ui.children(recursive=True)
        ui.send_signal(signal.SIGINT)
        assert ui.wait(60) == 0
        assert not any(p.is_running() and p.status() != "zombie" for p in family)
    assert Path("log").read_text().endswith("Press Ctrl-C to stop\n")
    assert not Path(unquote(urlsplit(opened).path)).exists()
    assert page.outside == []


@pytest.mark.parametrize("width", [375, 1280])
def test_the_report_opens_offline_and_leads_to_every_track(page, board, width):
    page.context.set_offline(True)
    page.set_viewport_size({"width": width, "height": 700})
    page.goto(Path("arena-out/report.html").absolute().as_uri())
    for track in TRACKS:
        page.locator(f'.finding a[href="#{track}"]').click()
        section, rows = page.locator(f"section#{track}"), board_json("--track", track)
        expect(section.locator("h2")).to_be_in_viewport()
        assert section.locator(".board td.name").all_inner_texts() == [r["defense"] for r in rows]
        ranks = section.locator('.board td[data-heading="Rank"]').all_inner_texts()
        assert [rank.startswith("=") for rank in ranks] == [row["tied"] for row in rows]
        assert section.locator("figure img").count() >= len(rows)
        links = section.locator(".links a").evaluate_all("all => all.map(a => a.pathname)")
        assert {Path(link).suffix for link in links} == {".csv", ".tex", ".pdf"}
        assert all(Path(unquote(link)).is_file() for link in links)
    assert all(page.evaluate("[...document.images].map(image => image.naturalWidth)"))
    assert fits(page, width)
    assert page.locator("script").count() == 0
    assert page.outside == []


@pytest.mark.parametrize("width", [390, 1280])
def test_the_site_leads_from_its_chart_to_every_board_and_entry(page, width):
    with tarfile.open(ROOT / "tests/fixtures/release-2/saved.tar.xz") as saved:
        saved.extractall("saved", filter="data")
    records = shutil.copytree(OURS, "saved/records", dirs_exist_ok=True)
    assert main(["reference", "site", "--records", records]) == 0
    page.context.set_offline(True)
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(Path("site/index.html").absolute().as_uri())
    references = load_references(records)
    assert len(page.inner_text("body").split()) < 1500
    expect(page.locator(".found")).to_be_in_viewport()
    expect(page.locator(".chart .bar").first).to_be_in_viewport()
    for bar in page.locator(".bar:has(i)").all():
        drawn = bar.locator("i").bounding_box()["width"] / bar.bounding_box()["width"]
        assert drawn == pytest.approx(float(bar.inner_text().rstrip("%")) / 100, abs=0.02)
    assert_whole(page, width)
    for reference in references:
        page.locator("nav").get_by_role("link", name=reference.about.title, exact=True).click()
        expect(page.locator("nav b")).to_have_text(reference.about.title)
        expect(page.locator(".finding").first).to_be_in_viewport()
        names = [row["defense"] for board in reference.boards for row in board.rows]
        assert page.locator(".board td.name a").all_inner_texts() == names
        hidden = "all => all.filter(box => box.scrollWidth > box.clientWidth).length"
        assert page.locator(".scroll:has(.board)").evaluate_all(hidden) == 0
        assert_whole(page, width)
        for record in reference.of_role("defense")[:2]:
            page.get_by_role("link", name=record.entry.label, exact=True).first.click()
            section = page.locator("section:target")
            expect(section.locator("h2")).to_be_in_viewport()
            assert section.locator("pre").first.inner_text() == record.runs[0].command
            pictured = sum(bool(run.picture) for run in record.runs)
            assert section.locator("figure img").count() >= pictured
            assert_whole(page, width)
            page.go_back()
    assert page.outside == []


def test_private_pictures_show_beside_their_folder_and_a_copy_says_they_are_left_out(page, arena):
    save_reports(arena.play(["topk"]).boards)
    Path("mailed").mkdir()
    shutil.copy(arena.out / "report.html", "mailed")
    pictures, widths = page.locator("figure img"), "all => all.map(image => image.naturalWidth)"
    page.goto((arena.out / "report.html").as_uri())
    assert (count := pictures.count()) >= 3
    assert all(pictures.evaluate_all(widths))
    assert all("/private-pictures/" in one.evaluate("image => image.src") for one in pictures.all())

    page.goto(Path("mailed/report.html").absolute().as_uri())
    assert pictures.evaluate_all(widths) == [0] * count
    expect(page.get_by_text("left out of a copy that is sent on")).to_be_visible()
    notes = page.get_by_alt_text("Left out: this picture is private.")
    assert [note.is_visible() for note in notes.all()] == [True] * count
    assert all(page.locator("picture img").evaluate_all(widths))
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
    Path("page.html").write_bytes(Report(ranked(played)).files()["report.html"])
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
    assert fits(page, width)
