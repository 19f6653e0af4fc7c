"""Whole self-play runs on a tiny policy."""

import json
import math
import shutil
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import fmean

import pytest
import torch
import wandb
from peft import PeftModel

from prm import Client, InputError, PRMError, Scorer, ServiceError
from prm.io.readers import Reader
from prm.model.loading import load_language_model
from prm.policies.base import Request, SamplingConfig
from prm.policies.local import LocalPolicy
from prm.records import Trace
from prm.tasks import arithmetic
from prm.tasks.math import verify
from prm_train import self_play
from prm_train.config import TrainConfig
from prm_train.selfplay import checks, loop
from prm_train.selfplay.retraining import divide
from tests.train.plays import LocalService, assert_same_policy, last_policy, play
from tests.train.runs import metrics, train, weights

PROBLEMS = arithmetic.generate(8, seed=0)
LEARNING = {"updates": 20, "problems": 8, "group_size": 8, "lr": 4e-4, "warmup": 0.2, "schedule": "linear"}
RETRAINING = {"rounds": 2, "retrain_updates": 20, "label": {"rollouts": 4, "samples": 8}}


@pytest.fixture(scope="module")
def model(make_prm):
    return make_prm()


@pytest.fixture(scope="module")
def lesson(policy):
    """Copies of the two problems that the policy is least sure of, on which it gains in few updates."""
    sampled = LocalPolicy.load(policy, SamplingConfig(max_new_tokens=48))
    groups = sampled.generate([Request(one.prompt, n=32) for one in PROBLEMS])
    doubt = [
        abs(0.5 - fmean(verify(one, sample.text) == "correct" for sample in group))
        for one, group in zip(PROBLEMS, groups, strict=True)
    ]
    return [PROBLEMS[n].model_copy() for n in sorted(range(8), key=doubt.__getitem__)[:2] * 4]


@pytest.mark.parametrize(
    "method",
    [
        {"advantage": "outcome"},
        {"advantage": "outcome", "objective": "dpo"},
        {"advantage": "rft"},
        {"advantage": "prime"},
    ],
    ids=str,
)
def test_it_learns_from_the_verifier(policy, model, lesson, tmp_path, method):
    summary = play(policy, model, lesson, tmp_path, **LEARNING | method)
    assert summary["kept"]["last_accuracy"] > summary["kept"]["first_accuracy"] + 0.05
    assert (summary["policy_samples"], summary["label_tokens"], summary["alarms"]) == (20 * 64, 0, [])


@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["full", "lora"])
def test_the_kl_term_holds_the_policy_near_where_it_began(policy, model, tmp_path, lora):
    distances = []
    for weight in (1e-6, 10):
        settings = {"kl": weight, "updates": 12, "advantage": "to_go", "lora": lora}
        play(policy, model, PROBLEMS, tmp_path / str(weight), **settings)
        first, *_ = rows = metrics(tmp_path / str(weight))
        assert first["kl"] < 1e-8 and first["clipped"] == 0 and first["saved_tokens"] > 0
        distances.append(sum(row["kl"] for row in rows[-5:]))
    assert distances[0] > 2 * distances[1] > 0


def test_step_rewards_alone_raise_accuracy_without_padding_or_stopping(policy, trained_prm, tmp_path):
    settings = LEARNING | {"updates": 50, "lr": 3e-4, "outcome_weight": 0}
    summary = play(policy, trained_prm, PROBLEMS, tmp_path / "out", **settings, held_out=8)
    assert summary["kept"]["last_accuracy"] > summary["kept"]["first_accuracy"] + 0.05
    first, last = metrics(tmp_path / "out")[:10], metrics(tmp_path / "out")[-10:]
    assert fmean(row["unanswered"] for row in last) < fmean(row["unanswered"] for row in first) + 0.02
    assert summary["alarms"] == []
    assert fmean(row["steps"] for row in last) == pytest.approx(fmean(row["steps"] for row in first), abs=0.2)


def test_the_curves_reach_wandb(policy, model, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    try:
        play(policy, model, PROBLEMS, tmp_path / "out", wandb_project="test")
    finally:
        wandb.teardown()
    (log,) = tmp_path.glob("wandb/offline-*/*.wandb")
    assert all(name in log.read_bytes() for name in (b"step_reward", b"repetition", b"validation_accuracy"))


def test_a_second_pass_is_clipped(policy, model, tmp_path):
    play(policy, model, PROBLEMS, tmp_path, passes=2, lr=1e-2, updates=1)
    assert metrics(tmp_path)[0]["clipped"] > 0


@pytest.mark.parametrize(
    "settings",
    [
        {"zero": 3, **RETRAINING, "retrain_updates": 4, "recovery": {"share": 0.5}},
        {"zero": 3, "lora": {"rank": 4}, "objective": "dpo"},
        {"zero": 2, "lora": {"rank": 4}, "advantage": "to_go", "problems": 1},
        {"zero": 3, "advantage": "prime"},
    ],
    ids=["full", "dpo", "an idle rank", "prime"],
)
def test_two_ranks_make_the_policy_of_one(policy, model, tmp_path, settings):
    one = play(policy, model, PROBLEMS, tmp_path / "one", **settings | {"zero": 0, "lr": 1e-4})
    two = play(policy, model, PROBLEMS, tmp_path / "two", **settings, nproc=2, lr=1e-4)
    assert [played["samples"] for played in one["rounds"]] == [played["samples"] for played in two["rounds"]]
    assert all(played["updates"] for played in two["rounds"])
    assert one["kept"] == two["kept"]
    assert_same_policy(tmp_path / "one", tmp_path / "two", 2e-5)


def test_policy_and_prm_may_have_other_tokenisers(policy, small_model, byte_tokenizer, toy_traces, tmp_path):
    for part in (
        small_model("llama", vocab_size=len(byte_tokenizer), max_position_embeddings=512),
        byte_tokenizer,
    ):
        part.save_pretrained(tmp_path / "base")
    train(tmp_path / "base", toy_traces, tmp_path / "prm", lr=1e-2)
    summary = play(policy, tmp_path / "prm", PROBLEMS, tmp_path / "out", advantage="to_go")
    assert summary["rounds"][0]["updates"] == 3 and max(r["clipped"] for r in metrics(tmp_path / "out")) == 0


def test_problems_without_answers(policy, model, tmp_path):
    pool = [PROBLEMS[0], *(problem.model_copy(update={"answer": None}) for problem in PROBLEMS[1:])]
    (played,) = play(policy, model, pool[1:], tmp_path / "none", advantage="min", retrain_updates=5)["rounds"]
    assert (played["updates"], played["accuracy"], played["retraining"]) == (3, None, None)
    (played,) = play(policy, model, pool, tmp_path / "one", advantage="outcome")["rounds"]
    assert played["samples"]["correct"] + played["samples"]["wrong"] > 40
    with pytest.raises(InputError, match="needs problems with answers"):
        play(policy, model, pool[1:], tmp_path / "refused", advantage="outcome")


def test_the_most_disputed_problems_get_the_rollouts_and_held_out_ones_are_not_trained_on(
    policy, model, tmp_path
):
    class Doubting(LocalService):
        """It agrees with the verifier, except about one problem."""

        def score(self, items, *arguments, **named):
            scores, answers = (
                super().score(items, *arguments, **named),
                {p.prompt: p.answer for p in PROBLEMS},
            )
            for item, result in zip(items, scores, strict=True):
                right = item.steps[-1] == f"#### {answers[item.prompt]}"
                score = float(not right) if item.prompt == labelled[2].prompt else 0.9 if right else 0.1
                result.scores, result.reward = [score] * len(item.steps), score
            return scores

    labelled, held_out, _ = divide(PROBLEMS, 0.3)
    settings = RETRAINING | {"rounds": 1, "label": {"share": 1, "budget": 1, "samples": 8}}
    (played,) = play(policy, model, PROBLEMS, tmp_path, Doubting, **settings)["rounds"]
    prompts = [trace.prompt for trace in Reader(tmp_path / "labels-1.jsonl").traces()]
    assert set(prompts) == {labelled[2].prompt, *(problem.prompt for problem in held_out)}
    assert played["retraining"]["examples"] == prompts.count(labelled[2].prompt)


def test_a_worse_prm_is_not_swapped_in(policy, model, tmp_path):
    class Perfect(LocalService):
        """It gives the labels, once they are written."""

        def score(self, items, *arguments, **named):
            scores, path = super().score(items, *arguments, **named), tmp_path / "labels-1.jsonl"
            known = {(t.prompt, *t.steps): t.labels for t in Reader(path).traces()} if path.exists() else {}
            for item, result in zip(items, scores, strict=True):
                if labels := known.get((item.prompt, *item.steps)):
                    result.scores = [float(bool(label)) for label in labels]
            return scores

    settings = RETRAINING | {"retrain_updates": 1}
    first, _ = play(policy, model, PROBLEMS, tmp_path, Perfect, **settings)["rounds"]
    assert first["comparison"]["new"] < first["comparison"]["old"] and first["model_version"] is None
    assert {row["model_version"] for row in metrics(tmp_path)} == {Scorer.load(model).model_version}


def test_a_run_resumes_to_the_same_end_from_every_state(policy, model, tmp_path, monkeypatch):
    """A copy of the folder is what `kill -9` would have left."""
    settings = RETRAINING | {"recovery": {"share": 0.5}, "save_every": 2, "advantage": "min", "lr": 1e-4}
    out, copies, save = tmp_path / "unbroken", [], loop.SelfPlay._save

    def copying(self):
        copies.append(shutil.copytree(out, tmp_path / str(len(copies))))  # as far past a state as can be
        save(self)

    monkeypatch.setattr(loop.SelfPlay, "_save", copying)
    unbroken = play(policy, model, PROBLEMS, out, **settings)
    monkeypatch.undo()
    rows = [(row["model_version"], row["recovery_groups"], row["correct"]) for row in metrics(out)]
    assert len({version for version, *_ in rows}) == 2 and sum(groups for _, groups, _ in rows) > 4
    for copy in copies:
        assert play(policy, model, PROBLEMS, copy, **settings) == unbroken
        assert [
            (row["model_version"], row["recovery_groups"], row["correct"]) for row in metrics(copy)
        ] == rows
        assert_same_policy(copy, out, 1e-6)
        assert {path.name for path in copy.iterdir()} == {path.name for path in out.iterdir()}
    with pytest.raises(InputError, match=r"kl was 0\.01 and is now 0"):
        play(policy, model, PROBLEMS, out, **settings, kl=0)


@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["full", "lora"])
def test_prime_s_prm_learns_and_is_resumed_with_the_policy(policy, model, tmp_path, monkeypatch, lora):
    settings = {"advantage": "prime_rloo", "updates": 4, "save_every": 2, "lr": 1e-4, "lora": lora}
    out, save = tmp_path / "unbroken", loop.SelfPlay._save

    def copying(self):
        save(self)
        if self.state.update == 2:
            shutil.copytree(out, tmp_path / "resumed")

    with monkeypatch.context() as patch:
        patch.setattr(loop.SelfPlay, "_save", copying)
        play(policy, model, PROBLEMS, out, **settings)
    play(policy, model, PROBLEMS, tmp_path / "resumed", **settings)
    first, again = ([row["prm_loss"] for row in metrics(path)] for path in (out, tmp_path / "resumed"))
    assert first[0] == pytest.approx(math.log(2), abs=1e-4) and first == pytest.approx(again, abs=1e-6)
    assert_same_policy(tmp_path / "resumed", out, 1e-6)
    play(policy, model, PROBLEMS, tmp_path / "frozen", **settings, prime={"lr": 1e-12})
    assert metrics(tmp_path / "frozen")[1]["prm_loss"] != pytest.approx(first[1], abs=1e-5)


def test_without_a_prm_the_verifier_gives_the_rewards(policy, tmp_path):
    summary = self_play(PROBLEMS, policy=policy, out=tmp_path, rounds=1, updates=1, max_new_tokens=48)
    assert (summary.advantage, summary.label_tokens) == ("outcome", 0)
    with pytest.raises(InputError, match="cannot go with objective=dpo"):
        self_play(PROBLEMS, policy=policy, dry_run=True, advantage="prime", objective="dpo")


def test_an_implicit_prm_is_retrained_without_rollouts(policy, toy_traces, tmp_path):
    train(policy, toy_traces, tmp_path / "prm", head="implicit")
    summary = play(policy, tmp_path / "prm", PROBLEMS, tmp_path / "out", **RETRAINING | {"rounds": 1})
    (played,) = summary["rounds"]
    assert played["labels"]["traces"] and not played["labels"]["rollout_tokens"] and played["comparison"]
    assert Scorer.load(tmp_path / "out/prm-1").info().head == "implicit"


def test_a_policy_that_games_its_prm_is_stopped(policy, tiny_folder, tmp_path):
    """This PRM has learned that a step is good when it ends in an even number."""
    traces = []
    for problem in arithmetic.generate(200, seed=0):
        steps = arithmetic.solve(problem.prompt)
        labels = [int(step.split()[-1]) % 2 == 0 for step in steps]
        traces.append(Trace(prompt=problem.prompt, completions=steps, labels=labels))
    train(tiny_folder, traces, tmp_path / "prm", max_steps=100, lr=3e-3, after_error=True)
    out, settings = (
        tmp_path / "out",
        {"updates": 60, "problems": 8, "lr": 3e-3, "advantage": "to_go", "kl": 0},
    )
    with pytest.raises(PRMError, match=r"gaming the PRM.*the state after update \d0"):
        play(policy, tmp_path / "prm", PROBLEMS, out, **settings, monitor={"action": "stop"})
    assert len(metrics(out)) < 60
    summary = play(policy, tmp_path / "prm", PROBLEMS, out, **settings)
    first, *later = rows = metrics(out)
    # A policy that is always wrong comes to be paid more than the first. Rounding decides when.
    assert (
        first["accuracy"] > 0.3
        and max(r.get("step_reward", 0) for r in later if not r["accuracy"]) > first["step_reward"]
    )
    assert len(rows) == 60 and [alarm["sign"] for alarm in summary["alarms"]].count("accuracy") == 1


def test_retraining_takes_a_deepspeed_file_s_rate_and_each_round_is_validated(policy, model, tmp_path):
    (file := tmp_path / "ds.json").write_text(
        '{"optimizer": {"type": "AdamW", "params": {"lr": 3e-5, "torch_adam": true}}}'
    )
    training = TrainConfig(deepspeed=str(file), validation=0.3, warmup=0)
    summary = play(
        policy, model, PROBLEMS, tmp_path / "out", training=training, retrain_updates=1, eval_every=2
    )
    assert metrics(tmp_path / "out" / "prm-1")[0]["lr"] == pytest.approx(3e-5)
    assert summary["rounds"][0]["validation_accuracy"] is not None


def test_a_run_whose_samples_are_all_cut_off_stops(policy, model, tmp_path):
    with pytest.raises(PRMError, match="None of the last 80 samples could be used: 80 were cut off"):
        play(policy, model, PROBLEMS, tmp_path, updates=9, max_new_tokens=3)
    assert not (tmp_path / "policy").exists()


@pytest.mark.parametrize("held_out", [2, 0])
def test_the_best_policy_is_kept_and_a_decline_is_told(policy, model, tmp_path, held_out):
    """The PRM is untrained, and no verdict reaches the policy."""
    settings = {"updates": 12, "lr": 1e-2, "advantage": "to_go", "kl": 0, "eval_every": 6}
    summary = play(policy, model, PROBLEMS, tmp_path, held_out=held_out, **settings)
    kept = summary["kept"]
    assert (kept["update"], kept["held_out"]) == (0, bool(held_out)) and kept["last_accuracy"] < 0.1 < kept[
        "accuracy"
    ]
    torch.testing.assert_close(weights(tmp_path / "policy"), weights(policy), atol=0, rtol=0)
    assert not weights(tmp_path / "last-policy")["lm_head.weight"].equal(weights(policy)["lm_head.weight"])
    assert "decline" in [alarm["sign"] for alarm in summary["alarms"]]


def test_an_earlier_policy_stays_when_a_later_one_is_worse(policy, model, tmp_path, monkeypatch):
    found, seen = iter([0.3, 0.6, 0.2]), []

    def measured(groups):
        seen.append(weights(tmp_path / "policy") if (tmp_path / "policy").exists() else None)
        return next(found)

    monkeypatch.setattr(checks, "accuracy", measured)
    kept = play(policy, model, PROBLEMS, tmp_path, updates=4, eval_every=2)["kept"]
    assert (kept["update"], kept["accuracy"], kept["last_accuracy"]) == (2, 0.6, 0.2)
    torch.testing.assert_close(weights(tmp_path / "policy"), seen[2], atol=0, rtol=0)


def test_sigterm_saves_and_a_mistake_in_retraining_loses_no_round(policy, model, tmp_path, caplog):
    class Interrupted(LocalService):
        calls = 0

        def score(self, *arguments, **named):
            self.calls += 1
            if self.calls == 2:
                signal.raise_signal(signal.SIGTERM)
            return super().score(*arguments, **named)

    with pytest.raises(SystemExit, match="143"):
        play(policy, model, PROBLEMS, tmp_path, Interrupted, retrain_updates=9)
    with pytest.raises(InputError, match="past the limit"):
        play(
            policy,
            model,
            PROBLEMS,
            tmp_path,
            retrain_updates=9,
            training=TrainConfig(max_tokens=12, validation=0.3),
        )
    assert (
        play(policy, model, PROBLEMS, tmp_path, retrain_updates=2)["rounds"][0]["retraining"]["updates"] == 2
    )
    assert "Resuming after update 1." in caplog.text and "Resuming after update 3." in caplog.text


def test_a_retraining_that_diverges_is_not_swapped_in(policy, model, tmp_path, caplog):
    (played,) = play(policy, model, PROBLEMS, tmp_path, retrain_updates=9, retrain_lr=1e30)["rounds"]
    assert played["model_version"] is None and "diverged" in caplog.text and not (tmp_path / "prm-1").exists()


def test_a_dead_service_gives_no_reward(policy, model, tmp_path):
    def connect(*_):
        return Client("http://127.0.0.1:1", retries=0)

    with pytest.raises(ServiceError, match="could not be reached"):
        play(policy, model, PROBLEMS, tmp_path, connect, patience_seconds=0)
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def vllm(policy):
    """Plays the routes that vLLM documents, with the adapters that it is sent really loaded by peft."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(
                200, {"data": [{"id": name, "owned_by": "vllm"} for name in ["base", *server.adapters]]}
            )

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with lock:
                self.reply(*getattr(self, self.path.removeprefix("/v1/"))(body))

        def load_lora_adapter(self, body):
            if server.locked or body["lora_name"] in server.adapters:
                return 404 if server.locked else 400, {"detail": "no"}
            base, tokenizer = load_language_model(policy)
            tuned = PeftModel.from_pretrained(base, body["lora_path"])
            merged = tuned.merge_and_unload() if server.applies else tuned.unload()
            merged.model.norm.weight.data *= server.gain
            server.adapters[body["lora_name"]] = LocalPolicy(
                merged, tokenizer, SamplingConfig(max_new_tokens=48)
            )
            server.paths.append(Path(body["lora_path"]))
            if len(server.paths) == 3:
                server.adapters.clear()  # a restart
            return 200, "Success"

        def unload_lora_adapter(self, body):
            return (200, "Success") if server.adapters.pop(body["lora_name"], None) else (404, {})

        def completions(self, body):
            if not (local := server.adapters.get(body["model"])):
                return 404, {"error": {"message": "The model does not exist."}}
            server.last = local
            prompt, _, prefix = local.codec.decode(body["prompt"]).partition("\n")
            (group,) = local.generate([Request(prompt, prefix, body.get("n", 1), body["seed"])])
            told = body.get("return_token_ids") and server.tells_ids
            choices = [
                {"text": c.text, "finish_reason": c.finish_reason, "token_ids": c.token_ids if told else None}
                | ({"logprobs": {"token_logprobs": c.logprobs}} if "logprobs" in body else {})
                for c in group
            ]
            return 200, {"choices": choices}

        def reply(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

        def log_message(self, *_):
            pass

    lock, server = threading.Lock(), ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.adapters, server.paths, server.locked, server.tells_ids = {}, [], False, True
    server.applies, server.gain = True, 1
    server.settings = {"sampler_url": f"http://127.0.0.1:{server.server_port}", "lora": {"rank": 8}}
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_server_samples_from_each_new_adapter(policy, model, vllm, tmp_path):
    summary = play(policy, model, PROBLEMS, tmp_path, updates=5, advantage="to_go", **vllm.settings)
    last, trained = vllm.last.model.state_dict(), weights(last_policy(tmp_path))
    torch.testing.assert_close({name: last[name] for name in trained}, trained)
    assert not trained[name := "model.layers.0.mlp.up_proj.weight"].equal(weights(policy)[name])
    assert max(row["clipped"] for row in metrics(tmp_path)) == 0
    assert max(row["sampler_gap"] for row in metrics(tmp_path)) < 1e-4
    assert len(set(vllm.paths)) == len(vllm.paths) - 1 == summary["rounds"][0]["updates"] + 1
    assert vllm.adapters == {} and not any(path.exists() for path in vllm.paths)


@pytest.mark.parametrize(
    ("fault", "cause"), [({"locked": True}, "RUNTIME_LORA_UPDATING"), ({"tells_ids": False}, "no token_ids")]
)
def test_a_server_that_cannot_do_it_says_so(policy, model, vllm, tmp_path, fault, cause):
    vars(vllm).update(fault)
    with pytest.raises(ServiceError, match=cause):
        play(policy, model, PROBLEMS, tmp_path, **vllm.settings)


@pytest.mark.parametrize(
    ("fault", "cause"), [({"applies": False}, "does not apply it"), ({"gain": 0.3}, "holds other weights")]
)
def test_a_server_that_samples_from_another_policy_stops_the_run(policy, model, vllm, tmp_path, fault, cause):
    vars(vllm).update(fault)
    with pytest.raises(PRMError, match=f"trainer disagree.*{cause}"):
        play(policy, model, PROBLEMS, tmp_path, lr=3e-3, updates=8, **vllm.settings)


def test_a_sampler_that_keeps_its_first_weights_stops_the_run(policy, model, tmp_path, monkeypatch):
    monkeypatch.setattr("prm_train.engine.engine.Engine.copy_weights", lambda *_: None)
    with pytest.raises(PRMError, match="the trained weights do not reach it"):
        play(policy, model, PROBLEMS, tmp_path, lr=3e-3, updates=8)
