import json
import os
import subprocess

HOSTILE = (
    "</span><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">{{ 7 * 7 }}"
)


def test_candidates_in_rows_or_in_lists_give_the_same_figures(prm, make_prm, tmp_path):
    responses = ["1 + 1 = 2\n#### 2", "#### 2.0", "#### 3", "no idea"]
    files = {
        "lists": [{"prompt": prompt, "answer": 2, "responses": responses} for prompt in "12"],
        "rows": [{"prompt": prompt, "answer": 2, "response": text} for text in responses for prompt in "12"],
    }
    model, reports = make_prm(), []
    for name, rows in files.items():
        (tmp_path / name).write_text(json.dumps(rows))
        reports += prm(
            "eval", "--model", model, "--data", tmp_path / name, "--report", tmp_path / f"{name}.html"
        )[1]
    assert reports[0] == reports[1]
    pools = reports[0]["pools"]
    assert [pools["accuracy"][way] for way in ("one_sample", "majority", "oracle")] == [0.5, 1, 1]
    assert (pools["undecided"], list(pools["curve"])) == (2, ["1", "2", "4"])
    assert "Best of N" in (tmp_path / "rows.html").read_text()


def test_the_report_in_a_browser_shows_users_text_as_text(chromium, prm, make_prm, tmp_path):
    rows = [
        {"problem": HOSTILE + str(label), "steps": ["1 + 1 = 2", HOSTILE], "label": label}
        for label in (-1, 1)
    ]
    data, page = tmp_path / "<b>.json", tmp_path / "report.html"
    data.write_text(json.dumps(rows))
    assert prm("eval", "--model", make_prm(), "--data", data, "--report", page)[0] == 0
    flags = [
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-quic",
    ]
    flags += [
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path / 'b'}",
    ]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    dom = subprocess.run(
        [chromium, *flags, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    assert "<title>A PRM on &lt;b&gt;.json</title>" in dom and "<script" not in dom and "<img" not in dom
    assert dom.count("{{ 7 * 7 }}") == dom.count('class="step"') == 4 and "<polyline" in dom
