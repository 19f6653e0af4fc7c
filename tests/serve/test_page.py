import json
import os

from playwright.sync_api import expect, sync_playwright

from tests.serve.conftest import API_KEY

STEPS = [
    "😀 <img src=x onerror=\"document.title='ran'\">",
    "7 + 5 = 12",
    "</li><b>12 - 3 = 9",
    "1 + 1",
    "#### 9",
]
CALL = {"id": "1", "type": "function", "function": {"name": "<b>add", "arguments": '{"a": 7}'}}
RUN = {
    "tools": [{"type": "function", "function": {"name": "<b>add"}}],
    "messages": [
        {"role": "user", "content": "7 + 5"},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": STEPS[0]},
        {"role": "assistant", "content": [{"type": "text", "text": "12"}]},
        {"role": "user", "content": "1"},
        {"role": "assistant", "content": "2"},
    ],
}
# In the other forms that logs have.
LOGGED = {
    "messages": [
        {"from": "human", "value": "7 + 5"},
        {"role": "tool_call", "content": '{"name": "add"}'},
        {"role": "tool_response", "content": "12"},
        {"role": "Assistant", "tool_calls": json.dumps([CALL])},
        {"role": "tool", "content": "12"},
        {"from": "gpt", "value": "12"},
    ],
    "finished": True,
}
QUIET = [
    "--disable-background-networking",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def test_the_page_in_a_browser(chromium, service, local):
    (result,) = local["a"].score([{"prompt": "7 + 5 - 3", "steps": STEPS}])
    with sync_playwright() as driver:
        page, asked = driver.chromium.launch(executable_path=chromium, args=QUIET).new_page(), []
        page.on("request", lambda request: asked.append(request.url))
        expect.set_options(timeout=60_000)
        page.goto(service.url)
        page.get_by_label("Problem").fill("7 + 5 - 3")
        page.get_by_label("Solution").fill("\n".join(STEPS))
        page.get_by_role("button").click()
        expect(page.get_by_role("status")).to_contain_text("API key")
        page.get_by_label("API key").fill(API_KEY)
        page.get_by_role("button").click()

        expect(page.locator("li .text")).to_have_text(STEPS)
        expect(page.locator("li .score")).to_have_text([f"{score:.3f}" for score in result.scores])
        expect(page.locator("li.first-error .number")).to_have_text(str(result.first_error + 1))
        colours = page.locator("li").evaluate_all(
            "rows => rows.map(row => getComputedStyle(row).backgroundColor)"
        )
        redness = [int(red) - int(green) for red, green, _ in (colour[4:-1].split(",") for colour in colours)]
        assert redness[result.scores.index(min(result.scores))] == max(redness) > min(redness)
        assert page.title() != "ran" and page.locator("img, b").count() == 0
        if picture := os.environ.get("PRM_PAGE_PICTURE"):
            page.screenshot(path=picture)

        page.get_by_label("Solution").fill("1 + " * 300)
        page.get_by_role("button").click()
        expect(page.get_by_role("status")).to_contain_text("reads at most 256")
        assert page.locator("li").count() == 0

        page.get_by_label("Score an agent").check()
        page.get_by_label("Messages and tools").fill("{")
        page.get_by_role("button").click()
        expect(page.get_by_role("status")).to_contain_text("not JSON")
        page.get_by_label("Messages and tools").fill(json.dumps(RUN))
        page.get_by_role("button").click()
        (turns,) = local["a"].score([RUN])
        expect(page.locator("li .text")).to_have_text(
            ["<b>add", "7 + 5", '<b>add({"a": 7})', STEPS[0], "12", "1", "2"]
        )
        expect(page.locator("li.context .role")).to_have_text(["tools", "user", "tool", "user"])
        expect(page.locator("li .score")).to_have_text([f"{score:.3f}" for score in turns.scores])
        assert len(turns.scores) == 3 and page.title() != "ran" and page.locator("img, b").count() == 0

        page.get_by_label("Messages and tools").fill(json.dumps(LOGGED))
        page.get_by_role("button").click()
        (ended,) = local["a"].score([LOGGED])
        expect(page.locator("li .score")).to_have_text([f"{score:.3f}" for score in ended.scores])
        expect(page.locator("li.context .text")).to_have_text(["7 + 5", "12", "12"])
        expect(page.get_by_role("status")).to_contain_text(f"complete and right is {ended.end:.3f}.")
    assert set(asked) == {f"{service.url}/", f"{service.url}/v1/score"}
