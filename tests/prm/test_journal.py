import os

import pytest

from prm import InputError
from prm.data.records import Trace
from prm.labelling.journal import journal_path, open_journal
from prm.labelling.labeller import Labelled
from prm.labelling.summary import LabelSummary


def result(number):
    trace = Trace(prompt=f"π{number}", completions=["a"], labels=[True])
    return Labelled(number=number, traces=[trace] * (number % 3), summary=LabelSummary(problems=1))


WHOLE = "".join(trace.model_dump_json() + "\n" for i in range(6) for trace in result(i).traces).encode()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "labels.jsonl"


def finish(out, **settings):
    with open_journal(out, settings) as journal:
        numbers = list(journal.unfinished(6))
        journal.add([result(number) for number in numbers])
        assert journal.summary.problems == 6
    return numbers


def test_what_finished_early_waits_its_turn_and_is_not_done_again(out):
    with open_journal(out, {}) as journal:
        journal.add([result(4), result(1), result(0)])
    assert out.read_text().count("\n") == 1
    assert (finish(out), finish(out), out.read_bytes()) == ([2, 3, 5], [], WHOLE)


@pytest.mark.parametrize("kept", [0, 1, 33, len(WHOLE) // 2, len(WHOLE)])
def test_a_write_that_ended_at_any_byte_is_completed(out, monkeypatch, kept):
    def full(_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full)
        finish(out)
    os.truncate(out, kept)
    assert (finish(out), out.read_bytes()) == ([], WHOLE)


@pytest.mark.parametrize("content", [WHOLE[:-1], WHOLE + b"mine\n"])
def test_a_file_that_was_edited_is_left_alone(out, content):
    finish(out)
    out.write_bytes(content)
    with pytest.raises(InputError, match="has been changed"):
        finish(out)
    assert out.read_bytes() == content


def test_other_settings_are_refused_until_the_file_is_removed(out):
    finish(out, seed=0)
    with pytest.raises(InputError, match="seed was 0 and is now 1"):
        finish(out, seed=1)
    out.unlink()
    assert finish(out, seed=1) == list(range(6))


def test_one_command_at_a_time(out):
    with open_journal(out, {}):
        with pytest.raises(InputError, match="Another command"):
            finish(out)
        assert journal_path(out).exists()
    assert not list(out.parent.iterdir())


def test_asking_for_fewer_problems_strands_none(out):
    with open_journal(out, {}) as journal:
        journal.add([result(0), result(3)])
        assert list(journal.unfinished(1)) == [1, 2]


def test_a_setting_that_a_later_release_adds_to_a_judge_is_no_change(out):
    finish(out, judges=[{"model": "a"}])
    assert finish(out, judges=[{"model": "a", "new": 1}]) == []
    with pytest.raises(InputError, match=r"judges\.0\.model was 'a'"):
        finish(out, judges=[{"model": "b"}])
