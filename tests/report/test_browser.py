"""The page in Chromium, opened as a file. Every test also fails on a console error or a request."""

import base64
import re
import shutil
from urllib.parse import parse_qs, urlencode, urlsplit

import pytest
from pictures import picture, saved
from reports import RECORD, group, learning, write_run, write_scored

from jaxrl_llm.report.page import write_report

pytestmark = pytest.mark.browser
api = pytest.importorskip("playwright.sync_api", reason="playwright is not installed; the browser extra has it")
expect = api.expect
OFFLINE = "gpu quic background-networking component-update sync"


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    with api.sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{name}" for name in OFFLINE.split())]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def show(browser, tmp_path):
    page = browser.new_page(viewport={"width": 1280, "height": 900}, offline=True, has_touch=True)
    into = tmp_path / "report.html"
    problems, requests = [], []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda request: requests.append(request.url))

    def show(*folders, fragment=""):
        write_report(list(map(str, folders)), str(into))
        page.goto(into.as_uri() + fragment)
        page.problems = problems
        return page

    yield show
    page.close()
    assert (problems, set(requests)) == ([], {into.as_uri()})


@pytest.fixture
def page(show, tmp_path):
    groups = [group(step) for step in range(1, 41)]
    return show(
        write_run(tmp_path / "long", learning(), groups, rate=0, batch_size=8),
        write_run(tmp_path / "short", learning(6, 0.6), groups[:6], rate=1, batch_size=8),
    )


def chart(page, name):
    return page.locator("#charts figure").filter(has=page.get_by_role("heading", name=name, exact=True))


def test_charts_read_out_their_values_by_pointer_and_by_key(page):
    expect(page.locator("#charts h3")).to_have_text(["eval/reward", "reward", "loss"])
    held_out = chart(page, "eval/reward")
    expect(held_out.locator(".interval")).to_have_count(2)
    held_out.locator(".plot").hover(position={"x": 5, "y": 50})
    expect(held_out.locator(".readout")).to_contain_text(re.compile(r"step 0.*0\.2.*95%: 0\.15 to 0\.25"))
    page.select_option("#axis", "time")
    for key in ("End", "ArrowLeft"):
        chart(page, "reward").locator(".plot").press(key)
    expect(chart(page, "reward").locator(".readout")).to_contain_text(re.compile(r"78 s, step 39long0\.39.*at 12 s"))


def test_smoothing_zooming_and_filtering(page):
    loss = chart(page, "loss")
    page.fill("#smoothing", "1")
    for key in ("Home", *["Shift+ArrowRight"] * 10):
        loss.locator(".plot").press(key)
    expect(loss.locator(".readout")).to_contain_text("long1smoothed 0.51")  # (1 + tanh(0.15)^2) / 2, for 0, 1, 0, ...
    page.fill("#smoothing", "0")
    expect(loss.locator(".line")).to_have_count(2)
    expect(loss.locator(".raw")).to_have_count(0)
    box = loss.locator(".plot").bounding_box()
    ends = {"source_position": {"x": box["width"] / 2, "y": 50}, "target_position": {"x": box["width"] - 5, "y": 50}}
    loss.locator(".plot").drag_to(loss.locator(".plot"), **ends)
    expect(chart(page, "reward").locator("text").first).to_have_text(re.compile(r"0\.2"))
    page.click("#unzoom")
    expect(chart(page, "reward").locator("text").first).to_have_text(re.compile(r"0(\.1)?$"))
    loss.get_by_role("button", name="log").click()
    expect(loss.locator(".omitted")).to_have_text("The log axis leaves out 23 points at or below 0.")  # 20 + 3
    expect(page.locator("#fits .omitted")).to_have_text("The log axis leaves out 2 points at or below 0.")
    page.fill("#filter", "PADD score")
    expect(page.locator("#charts h3")).to_have_text(["padding", "time/score"])


def steps_shown(page):
    """The ends of the x axis, once the URL has them."""
    page.evaluate("new Promise((done) => setTimeout(done, 150))")  # The page's own, shorter timer fires first.
    state = parse_qs(urlsplit(page.evaluate("location.href")).fragment)
    return [float(*state[end]) for end in ("from", "to") if end in state]


def test_keys_and_buttons_zoom_and_never_pass_the_last_step(page):
    plot = chart(page, "reward").locator(".plot")
    for keys, ends in [(["End", "+"], [20, 40]), ([">"], [20, 40]), (["<"], [10, 30]), (["-", "-"], [])]:
        for key in keys:
            plot.press(key)
        assert steps_shown(page) == ends
    expect(plot).to_be_focused()
    page.tap("#zoom-in")
    assert steps_shown(page) == [10, 30]
    page.get_by_role("button", name="Only short").click()
    assert steps_shown(page) == []


def test_a_finger_zooms_and_taps(page):
    plot = chart(page, "reward").locator(".plot")
    plot.tap(position={"x": 5, "y": 50})
    expect(plot.locator(".readout")).to_contain_text("step 1")
    box = plot.bounding_box()
    device = page.context.new_cdp_session(page)
    for kind, share in [("touchStart", 0.55), ("touchMove", 0.7), ("touchMove", 1.3), ("touchEnd", None)]:
        points = [{"x": box["x"] + share * box["width"], "y": box["y"] + 50}] if share else []
        device.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    first, last = steps_shown(page)
    assert (first, last) == (pytest.approx(20, abs=2), 40)


def test_the_held_out_curve_shows_between_two_evaluations(show, tmp_path):
    page = show(write_scored(tmp_path / "run", [0.8, 0.8]), fragment="#from=10&to=20")
    plot = chart(page, "eval/reward").locator(".plot")
    expect(plot.locator("text[text-anchor=end]")).to_contain_text(["0.2", "0.3", "0.4"])
    plot.press("End")
    expect(plot.locator(".readout")).to_contain_text("step 0")


def test_a_value_read_as_soon_as_a_chart_is_drawn_stays(page):
    page.evaluate("""async () => {
        document.getElementById("axis").dispatchEvent(new Event("change"));
        document.querySelector("#charts .plot").dispatchEvent(new KeyboardEvent("keydown", {key: "End"}));
        for (let frame = 0; frame < 3; frame++) await new Promise(requestAnimationFrame);
    }""")
    assert "step 40" in chart(page, "eval/reward").locator(".readout").text_content()


def test_back_and_reload_keep_the_view(page):
    page.select_option("#run", label="short")
    page.fill("#search", "right")
    page.press("#step", "ArrowLeft")
    page.select_option("#axis", "time")
    chart(page, "loss").get_by_role("button", name="log").click()
    page.click("#zoom-in")
    page.get_by_role("link", name="Settings").click()
    assert steps_shown(page) == [20, 60]
    for leave in (page.reload, lambda: (page.goto("about:blank"), page.go_back())):
        leave()
        expect(page.locator("#run option:checked")).to_have_text("short")
        expect(page.locator("#search")).to_have_value("right")
        expect(page.locator("#step-note")).to_contain_text("in a step of short")
        expect(page.locator(".response:has(mark)")).to_contain_text("right 5")
        expect(chart(page, "loss").locator(".omitted")).to_contain_text("leaves out 11 points")  # Steps 10 to 30.


def test_the_url_stays_text_and_nonsense_in_it_is_ignored(page):
    markup = "<img src=x onerror=console.log(1)>"
    keys = ["search", "run", "step", "axis", "smoothing", "family", "log", "hide", "theme", "order", "__proto__"]
    page.goto(f"{page.url}#{urlencode(dict.fromkeys(keys, markup))}&from=-1e999&to=1e999&%zz")
    expect(page.locator("#search")).to_have_value(markup)
    expect(page.locator("#run option:checked")).to_have_text("long")
    expect(page.locator("#charts .line")).to_have_count(6)
    expect(page.locator("img")).to_have_count(0)


def test_seeds_are_one_band_and_the_page_leads_with_scores_and_differences(show, tmp_path):
    for method, gain in [("grpo", 0), ("dapo", 0.3)]:
        for seed in range(3):
            scores = [gain + seed / 10, gain + seed / 10 + 0.2]
            write_scored(tmp_path / f"runs/{method}{seed}", scores, seed=seed, method={"name": method})
    page = show(tmp_path / "runs")
    expect(page.locator("main section").first.locator("#finals tbody tr").first).to_have_text(
        "dapo00.4step 400.4step 400step 0eval/rewardmethod.name=dapo · seed 0"
    )
    expect(page.locator("#paired tbody tr")).to_contain_text(
        re.compile(r"grpomean 0.2.*dapomean 0.5.*0.3worse3 paired")
    )
    held_out = chart(page, "eval/reward")
    expect(held_out.locator(".seeds .interval")).to_have_count(2)
    held_out.locator(".plot").press("End")
    expect(held_out.locator(".readout")).to_contain_text("method.name=dapo0.5mean of 3 seeds, from 0.4 to 0.6")
    page.uncheck("#bands")
    expect(held_out.locator(".line")).to_have_count(6)


def test_a_fork_starts_on_its_parents_curve(show, tmp_path):
    parent = write_run(tmp_path / "parent", learning(), rate=1)
    record = RECORD | {"parent": {"run": str(parent), "step": 20}}
    own = [line | {"reward": 0.9} for line in learning()[21:]]
    page = show(parent, write_run(tmp_path / "fork", learning(20) + own, rate=2, record=record))
    expect(page.locator("#runs li").last).to_contain_text("fork of parent at step 20")
    reward = chart(page, "reward")
    expect(reward.locator(".line")).to_have_count(2)
    of_parent, of_fork = (line.get_attribute("d").strip("M").split("L") for line in reward.locator(".line").all())
    assert (len(of_fork), of_fork[0]) == (21, f"{of_parent[19]}h0")
    page.get_by_role("button", name="Only fork").click()
    expect(reward.locator(".inherited .line")).to_have_count(1)
    reward.locator(".plot").press("Home")
    expect(reward.locator(".readout")).to_contain_text("before the fork")


def test_every_section_follows_the_chosen_runs(page):
    expect(page.locator("#differences tbody tr")).to_have_text(["rate01"])
    expect(page.locator("#fits tbody tr")).to_contain_text(["held-out reward21 points0.20.8", "No fit. Too few points"])
    times = ["2 s", "", "1 s", "0.25 s", "0.5 s", "0.25 s", "0 sprobably in 1 step", "80 s40 steps"]
    expect(page.locator("#times tbody tr").first.locator("td")).to_have_text(times)
    expect(page.locator("#step-note")).to_contain_text("Showing 1 of the 8 groups in a step of long.")
    page.get_by_role("checkbox", name="long").press("Space")
    for each in ("#charts figure:first-child .line", "#fits tbody tr", "#times tbody tr"):
        expect(page.locator(each)).to_have_count(1)
    expect(page.locator("#differences")).to_contain_text("batch_size")
    expect(page.locator("#step-name")).to_have_text("step 6")
    expect(page.locator("#run option")).to_have_text(["short"])
    page.get_by_role("checkbox", name="short").uncheck()
    expect(page.locator("#charts")).to_have_text("No run is chosen.")
    expect(page.locator("#groups")).to_have_text("No run is chosen.")


def test_groups_are_stepped_through_and_searched(page):
    rows = page.locator(".response:not(.heading)")
    expect(rows).to_have_text(["1+0.5right 40", "0\N{MINUS SIGN}0.5wrong 40cut off"])
    page.press("#step", "Home")
    page.click("#later")
    page.select_option("#order", "logged")
    expect(rows).to_contain_text(["wrong 2", "right 2"])
    page.fill("#search", "RIGHT 3")
    expect(page.locator("#groups-note")).to_have_text("11 of 40 groups match, at 11 steps.")
    page.click("#later")
    expect(rows.last).to_contain_text("right 30")
    expect(page.locator("mark")).to_have_text(["right 3"])
    page.fill("#search", "(.*")
    expect(page.locator("#groups")).to_have_text("No prompt or completion matches.")


def test_it_is_dark_when_asked_and_fits_a_narrow_window(page):
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(17, 20, 24)")
    page.select_option("#theme", "light")
    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")
    page.set_viewport_size({"width": 340, "height": 700})
    chart(page, "reward").locator(".plot").hover()
    assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_text_stays_text(show, tmp_path):
    text = "</script><!--<script>document.title = 1</script><img src=x onerror=console.log(1)> $data ${1} &amp;"
    scored = {"scores": {text: [0, 1], "b": [0, 1]}, "notes": {text: [text, ""]}}
    samples = [group(1, prompt=[{"role": text, "content": text}], responses=[text, "a\u202eb\ud800"], **scored)]
    metrics = [{"step": 1, text: 1, "__proto__": 2, "constructor": 3}]
    folder = write_run(tmp_path / "<img src=x>", metrics, samples, method=text, **{text: text})
    page = show(folder, write_run(tmp_path / "other", [{"step": 1, "loss": 1}]))
    page.get_by_role("button", name="all 4").click()
    page.fill("#search", "<img")
    chart(page, text).locator(".plot").hover()
    expect(page.locator(".readout bdi")).to_have_text("<img src=x>")
    expect(page.locator(".text")).to_have_text([text, r"a\u202eb\ud800", text])
    for each in (".role", ".tags", "#runs", "#charts", "#differences"):
        expect(page.locator(each).last).to_contain_text(text)
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    assert page.title().startswith("<img src=x>, other")


def test_images_are_shown_in_place_and_a_tampered_one_only_by_name(show, tmp_path):
    def message(role, content, *names):
        return {"role": role, "content": content, "image_parts": names}

    sizes = {"wide": (30, 10), "tall": (10, 40)}
    thumbnails = {name: base64.b64encode(saved(picture(0, *size), "JPEG")).decode() for name, size in sizes.items()}
    thumbnails["tampered"] = (tmp_path / "a.jpg").as_uri()
    turns = [[message("tool", "<image>then<image>", "tall", "tampered")], []]
    prompt = [message("user", "is <image> red?", "wide")]
    samples = [group(1, thumbnails=thumbnails), group(2, prompt=prompt, messages=turns)]
    page = show(write_run(tmp_path / "run", learning(2), samples))
    expect(page.locator(".prompt .text")).to_have_text("is red?")
    expect(page.locator(".prompt img")).to_have_js_property("naturalWidth", 30)
    expect(page.locator(".said img")).to_have_js_property("naturalHeight", 40)
    expect(page.locator(".said .text:has(img) .tag")).to_have_text("tampered")
    page.fill("#search", "red")
    expect(page.locator(".prompt img + mark")).to_have_text("red")


def test_the_policy_refuses_markup_and_loading(page):
    with pytest.raises(api.Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")
    assert page.evaluate("fetch('data:,x').then(() => 'loaded', () => 'refused')") == "refused"
    page.wait_for_timeout(100)
    assert any("Content Security Policy" in str(problem) for problem in page.problems)
    page.problems.clear()


def test_runs_that_are_barely_begun_or_of_other_kinds(show, tmp_path):
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "add"}]}
    episode = group(1, messages=[[call, {"role": "tool", "content": "4"}], []], rewards=[None, 1], kept=[False, True])
    pair = {"step": 1, "prompt": [5, 6], "responses": ["good", "bad", ""], "rewards": [1, 0, None], "scores": {}}
    long = [{"step": n, "loss": None if n == 7 else 1 / n, "reward": None} for n in range(1, 3001)]
    write_run(tmp_path / "runs/begun", learning(0))
    write_run(tmp_path / "runs/episodes", learning(1), [episode])
    write_run(tmp_path / "runs/long", long, map(group, range(1, 601)))
    write_run(tmp_path / "runs/pairs", [{"step": 1, "loss": 0.7, "time/step": 1, "time/update": 1}, "damage"], [pair])
    (write_run(tmp_path / "runs/unlogged") / "metrics.jsonl").unlink()
    page = show(tmp_path / "runs")
    expect(page.locator("#notices")).to_have_text("pairs: left out 1 damaged line of metrics.jsonl.")
    expected = {
        "begun": ["step 0 of 40", "This run has logged no groups", "No chosen run has finished a step"],
        "episodes": ['assistant{"tool_calls": [{"name": "add"}]}tool4', "not trained on"],
        "long": ["Long curves are thinned", "not finite", "This page holds 500 of the 600 logged groups"],
        "pairs": ["[5, 6]LabelResponse1good0bad", "No chosen run has logged a reward"],
        "unlogged": ["No step has been logged yet"],
    }
    for name, texts in expected.items():
        page.get_by_role("button", name=f"Only {name}").click()
        for axis in ("time", "step"):
            page.select_option("#axis", axis)
            expect(page.locator(".plot:empty")).to_have_count(0)
        for text in texts:
            expect(page.locator("body > main, aside").filter(has_text=text)).to_have_count(1)
