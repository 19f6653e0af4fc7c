import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from prm.io.files import write_records
from prm.model.card import Origin, read_origin, write_card
from prm.model.config import ImportConfig
from prm.model.export import export
from prm.tasks import arithmetic
from prm_train import dpo, self_play, sft, train_prm


@pytest.fixture(scope="module")
def made(policy, toy_traces, tmp_path_factory):
    """Every kind of checkpoint."""
    out, problems = tmp_path_factory.mktemp("made"), arithmetic.generate(8, 0)
    write_records(
        data := out / "my|labels.jsonl",
        [one.model_copy(update={"labelled_by": f"model-labelled: {out}/X"}) for one in toy_traces],
    )
    pairs = [{"prompt": one.prompt, "chosen": one.solution, "rejected": "0"} for one in problems]
    train_prm(data, model=policy, out=out / "lora", lora={"rank": 2}, max_steps=2, split="lines")
    train_prm(data, model=policy, out=out / "probe", head="probe", split="lines")
    export(out / "lora", out / "export", ImportConfig(), "auto")
    sft(problems, model=policy, out=out / "sft", max_steps=1)
    dpo(pairs, model=policy, out=out / "dpo", max_steps=1)
    self_play(
        problems,
        policy=policy,
        out=out / "played",
        advantage="outcome",
        rounds=1,
        updates=1,
        max_new_tokens=48,
    )
    return out


@pytest.mark.parametrize("name", ["lora", "probe", "export", "sft", "dpo", "played/policy"])
def test_every_kind_has_a_card_and_names_no_path(name, made, policy):
    card, is_prm = ModelCard.load(made / name / "README.md"), name in ("lora", "probe", "export")
    assert card.data.pipeline_tag == ("token-classification" if is_prm else "text-generation")
    assert "Base model: the local folder `policy`" in card.text and "## Figures" in card.text
    if is_prm:
        assert all(part in card.text for part in ("`my labels.jsonl`", "rule: `lines`", "model-labelled: X"))
    for path in (made / name).rglob("*"):
        if path.suffix in (".json", ".md", ".jsonl"):
            assert str(made.parent) not in path.read_text() and str(policy.parent) not in path.read_text(), (
                path
            )


def test_hub_names_go_into_the_header_and_are_inherited(make_prm, tmp_path):
    first = make_prm()
    write_card(first, Origin.of("training", "owner/base@abc", ["owner/data:main:train", "/home/me/x.csv"]))
    data = ModelCard.load(first / "README.md").data
    assert (data.base_model, data.datasets, read_origin(first).files) == (
        "owner/base",
        ["owner/data"],
        ["x.csv"],
    )
    assert Origin.of("training", first, []).base_model == "owner/base"


def test_an_edited_card_outlives_a_rerun_and_an_overwrite(tiny_folder, toy_traces, tmp_path):
    given, card = {"model": tiny_folder, "out": tmp_path, "overwrite": True}, tmp_path / "README.md"
    train_prm(toy_traces, max_steps=1, **given)
    train_prm(toy_traces, max_steps=2, **given)
    assert "| `updates` | 2 |" in card.read_text()
    card.write_text(mine := card.read_text().replace("# A process", "# My process"))
    train_prm(toy_traces, max_steps=2, model=tiny_folder, out=tmp_path)
    train_prm(toy_traces, max_steps=3, **given)
    assert card.read_text() == mine


class Hub(BaseHTTPRequestHandler):
    """The calls of an upload. As the Hub documents, it obeys the .gitignore that comes with them."""

    def do_GET(self):
        self.reply({"id": "me/prm", "sha": "0" * 40})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if "/preupload/" in self.path:
            asked = json.loads(body)
            ignored = asked.get("gitIgnore", "").split()
            files = [
                {"path": one["path"], "uploadMode": "regular", "shouldIgnore": one["path"] in ignored}
                for one in asked["files"]
            ]
            return self.reply({"files": files})
        if "/commit/" in self.path:
            self.server.files += [line["value"].get("path") for line in map(json.loads, body.splitlines())]
        url = f"http://{self.headers['Host']}/me/prm"
        return self.reply({"url": url, "commitUrl": f"{url}/commit/{'1' * 40}", "commitOid": "1" * 40})

    def reply(self, value):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body := json.dumps(value).encode())))
        self.end_headers()
        self.wfile.write(body)


def test_the_hub_s_own_command_uploads_all_but_the_seen_problems(made):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_TOKEN": "none"}
        environment |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1", "HF_HUB_OFFLINE": "0"}
        command = [Path(sys.executable).with_name("hf"), "upload", "me/prm", made / "lora"]
        done = subprocess.run(
            command, env=os.environ | environment, capture_output=True, text=True, timeout=300
        )
        server.shutdown()
    assert done.returncode == 0, done.stderr
    own = {
        path.relative_to(made / "lora").as_posix() for path in (made / "lora").rglob("*") if path.is_file()
    }
    assert own - set(server.files) == {"seen_problems.txt"}
