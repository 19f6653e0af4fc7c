"""The Game of 24's recipe at a small size. Its figures are the benchmark's business."""

import json

from prm.io.readers import Reader

SMALL = [
    *("tiny={layers: 2, width: 32}", "problems.validation=1", "problems.examples=600", "warm_start.lr=0.01"),
    *("warm_start.epochs=2", "label.samples=16", "label.rollouts=2", "evaluate.n=4", "selfplay=null"),
]


def test_the_recipe_runs_and_its_policy_and_prm_search(prm, tmp_path):
    rows = ["1,1 1 4 6,4.4", "2,1 1 11 11,4.4", "3,1 1 3 8,4.5", "4,1 1 1 8,4.5", "901,4 5 6 10,9.9"]
    (table := tmp_path / "24.csv").write_text(
        "\r\n".join(["Rank,Puzzles,AMT (s)", *rows]), encoding="utf-8-sig"
    )
    out = tmp_path / "run"
    status, (summary,), _ = prm("run", "--config", "game24", "--problems", table, "--out", out, *SMALL)
    assert status == 0 and summary["problems"] == {"train": 3, "validation": 1, "test": 1}
    assert {"one_sample", "majority", "likelihood", "prm", "beam", "oracle"} < summary["evaluate"][
        "best_of_n"
    ].keys()
    trained = {trace.prompt for trace in Reader(out / "labels.jsonl").traces()}
    assert len(trained) == 3 and "4 5 6 10" not in trained

    (tmp_path / "seen.jsonl").write_text(
        "\n".join(json.dumps({"prompt": p, "answer": "24"}) for p in trained)
    )
    models = "--policy", out / "policy", "--model", out / "prm", "--out", tmp_path / "chosen.jsonl"
    _, (found,), _ = prm(
        "search", "--config", "game24", "--problems", tmp_path / "seen.jsonl", *models, "--n", 32
    )
    chosen = [json.loads(line) for line in (tmp_path / "chosen.jsonl").open()]
    solved = [one["response"].rpartition("\n")[2] for one in chosen if one["outcome"] == "correct"]
    assert found["accuracy"] == len(solved) / 3 > 0.5
    _, (tested,), _ = prm("search", "--config", "game24", "--problems", table, *models[:4], "--n", 2)
    _, (labelled,), _ = prm(
        "label", "--config", "game24", "--problems", table, *models[:2], "--out", tmp_path / "more.jsonl"
    )
    assert (tested["problems"], labelled["problems"]) == (1, 4)
    assert all(line.endswith(" = 24") and eval(line.partition("=")[0]) == 24 for line in solved)
