import resource
import shutil
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest
import torch

from prm import InputError, PRMError, Scorer
from prm.model.loading import load_language_model
from prm.runtime.progress import console
from prm.runtime.resuming import held
from prm_train.engine.engine import Engine
from prm_train.engine.folder import TrainingFolder
from prm_train.objectives.steps import StepObjective
from tests.train.runs import LIKELIHOOD, metrics, train, weights

REPEATABLE = ("update", "loss", "lr", "tokens", "grad_norm", "validation_loss")


def assert_same(folder, unbroken):
    torch.testing.assert_close(weights(folder), weights(unbroken), atol=0, rtol=0)
    ours, theirs = ([[row.get(key) for key in REPEATABLE] for row in metrics(f)] for f in (folder, unbroken))
    assert ours == theirs
    assert Scorer.load(folder).model_version == Scorer.load(unbroken).model_version
    assert not (folder / "state").exists()


@pytest.fixture
def run(tiny_folder, toy_traces):
    return partial(
        train, tiny_folder, toy_traces[:20], max_steps=6, save_every=2, eval_every=2, validation=0.3
    )


@contextmanager
def before_update(monkeypatch, number, fault):
    update = Engine.update

    def faulty(engine, batch):
        if engine.updates_done + 1 == number:
            fault(engine)
        return update(engine, batch)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "update", faulty)
        yield


def interrupt(_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    "settings",
    [{}, {"zero": 1, "precision": "bf16"}, {"zero": 2, "head": LIKELIHOOD}, {"zero": 3, "lora": {"rank": 4}}],
    ids=str,
)
def test_ten_rows_resumed_from_each_checkpoint(tiny_folder, toy_traces, tmp_path, monkeypatch, settings):
    common = {"batch_size": 4, "epochs": 2, "max_steps": None, "save_every": 1}
    run = partial(train, tiny_folder, toy_traces[:10], **common, **settings)
    assert run(tmp_path / "unbroken").updates == 6
    for number in range(2, 7):
        with before_update(monkeypatch, number, interrupt), pytest.raises(KeyboardInterrupt):
            run(tmp_path / "broken")
        assert {path.name for path in (tmp_path / "broken" / "state").iterdir()} == {
            "data",
            f"update-{number - 1}",
        }
    run(tmp_path / "broken")
    assert_same(tmp_path / "broken", tmp_path / "unbroken")


@pytest.mark.parametrize(("begun_with_bf16", "noted"), [(False, True), (True, True), (False, False)])
def test_a_run_keeps_its_precision_on_another_cpu(
    tiny_folder, toy_traces, tmp_path, monkeypatch, begun_with_bf16, noted
):
    """Earlier releases noted none, and took fp32 on every CPU."""
    for part in load_language_model(tiny_folder, torch.bfloat16):
        part.save_pretrained(tmp_path / "half")
    run = partial(train, tmp_path / "half", toy_traces[:10], save_every=1)
    monkeypatch.setattr("prm.model.precision.has_bf16", lambda _: begun_with_bf16)
    run(tmp_path / "unbroken")
    with before_update(monkeypatch, 2, interrupt), pytest.raises(KeyboardInterrupt):
        run(tmp_path / "broken")
    if not noted:
        (tmp_path / "broken" / "state" / "update-1" / "precision").unlink()
    monkeypatch.setattr("prm.model.precision.has_bf16", lambda _: not begun_with_bf16)
    run(tmp_path / "broken")
    assert_same(tmp_path / "broken", tmp_path / "unbroken")
    assert (weights(tmp_path / "broken")["model.norm.weight"].dtype == torch.bfloat16) == begun_with_bf16


def test_a_kill_at_any_rename_loses_nothing(run, tmp_path, monkeypatch):
    """Copies of the folder are what `kill -9` would have left, since it runs no clean-up."""
    out, copies = tmp_path / "out", []

    def copying(original):
        def move(path, target):
            copies.append(shutil.copytree(out, tmp_path / f"copy-{len(copies)}"))
            return original(path, target)

        return move

    with monkeypatch.context() as patch:
        for name in ("rename", "replace"):
            patch.setattr(Path, name, copying(getattr(Path, name)))
        run(out, max_steps=3)
    assert len(copies) > 15
    for copy in copies:
        if copy != copies[-1]:  # which lacks only its model card
            with pytest.raises(InputError):
                Scorer.load(copy)
        run(copy, max_steps=3)
        assert_same(copy, out)
        assert {path.name for path in copy.iterdir()} == {path.name for path in out.iterdir()}


@pytest.mark.parametrize(
    ("update", "room"), [(4, 50_000), (6, 50_000), (5, 0)], ids=["best", "last", "metrics"]
)
def test_a_full_disk_leaves_the_last_checkpoint(run, tmp_path, monkeypatch, update, room):
    run(tmp_path / "unbroken")
    monkeypatch.setattr(console, "quiet", True)  # what pytest captures goes to a file too
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with before_update(monkeypatch, update, lambda _: fill()), pytest.raises(PRMError) as failure:
            run(tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    saved = (update - 1) // 2 * 2
    failure.match(f"is the disk full.*Intact: the state after update {saved}")
    assert Scorer.load(tmp_path / "out" / "state" / f"best-{saved}").score([]).results == []
    run(tmp_path / "out")
    assert_same(tmp_path / "out", tmp_path / "unbroken")


def test_a_full_disk_while_the_state_is_saved(run, tmp_path, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with before_update(monkeypatch, 4, lambda _: fill()), pytest.raises(PRMError) as failure:
            run(tmp_path, eval_every=100)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    failure.match("is the disk full.*after update 2")
    assert {path.name for path in (tmp_path / "state").iterdir()} == {"data", "update-2"}


@pytest.mark.parametrize("zero", [0, 2, 3])
@pytest.mark.parametrize("what", ["loss", "gradient's norm"])
def test_a_number_that_is_not_finite_leaves_the_last_checkpoint(run, tmp_path, monkeypatch, what, zero):
    shares = StepObjective.losses

    def spoiled(*arguments):
        loss = shares(*arguments)["loss"]
        return {"loss": loss * torch.nan if what == "loss" else (loss * 0).sqrt()}

    spoil = before_update(
        monkeypatch, 4, lambda engine: setattr(engine.objective, "losses", partial(spoiled, engine.objective))
    )
    with spoil, pytest.raises(PRMError, match=f"The {what} is .* at update 4.*after update 2.*best-2"):
        run(tmp_path, zero=zero)
    assert all(value.isfinite().all() for value in weights(tmp_path / "state" / "best-2").values())
    with pytest.raises(InputError, match=r"has not finished.*best-2"):
        Scorer.load(tmp_path)


@pytest.mark.parametrize("finished", [True, False])
def test_another_run_is_never_overwritten_unasked(
    run, tiny_folder, toy_traces, make_prm, tmp_path, monkeypatch, finished
):
    def content():
        return {
            path: path.read_bytes()
            for path in tmp_path.rglob("*")
            if path.is_file() and path.parent.name != "data"
        }

    with before_update(monkeypatch, 99 if finished else 4, interrupt), suppress(KeyboardInterrupt):
        summary = run(tmp_path)
    before, same = content(), run.keywords
    for cause, other in {
        "lr was 0.001 and is now 0.002": partial(run, lr=0.002),
        "data was": partial(train, tiny_folder, toy_traces[:19], **same),
        "model was": partial(train, make_prm(), toy_traces[:20], **same),
        "no labelled step": partial(train, tiny_folder, [], overwrite=True),
        "Cannot add the LoRA": partial(run, overwrite=True, lora={"targets": ["absent"]}),
    }.items():
        with pytest.raises(InputError, match=cause):
            other(tmp_path)
    with held(tmp_path), pytest.raises(InputError, match="Another command is writing"):
        run(tmp_path)
    assert not finished or run(tmp_path, micro_batch_tokens=9) == summary
    assert content() == before

    run(tmp_path, lr=0.002, max_steps=2, overwrite=True)
    assert len(metrics(tmp_path)) == TrainingFolder(tmp_path).record["summary"]["updates"] == 2


def test_a_folder_of_the_user_s_own_is_not_overwritten_even_when_asked(run, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        run(tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_saved_state_counts_without_its_metrics(run, tmp_path, monkeypatch):
    with before_update(monkeypatch, 4, interrupt), pytest.raises(KeyboardInterrupt):
        run(tmp_path)
    (tmp_path / "metrics.jsonl").unlink()
    with pytest.raises(InputError, match="holds another training"):
        run(tmp_path, lr=0.5)
    assert run(tmp_path).updates == 6


def test_too_little_memory_names_its_remedies(run, tmp_path, monkeypatch):
    def exhaust(_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")

    with (
        before_update(monkeypatch, 3, exhaust),
        pytest.raises(PRMError, match=r"memory\. Lower micro.*update 2"),
    ):
        run(tmp_path)
