import os

import pytest

from prm import InputError, PRMError
from prm.runtime.journal import journal_path, open_journal


def pieces(*numbers):
    return {number: [f"π{number}" * 9] * (number % 3) for number in numbers}


WHOLE = "".join(f"{line}\n" for lines in pieces(*range(6)).values() for line in lines).encode()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "labels.jsonl"


def finish(out, **settings):
    with open_journal(out, settings) as journal:
        numbers = list(journal.unfinished(6))
        journal.add(pieces(*numbers), {})
        assert journal.finished == 6
    return numbers


def test_what_finished_early_waits_its_turn_and_is_not_done_again(out):
    with open_journal(out, {}) as journal:
        journal.add(pieces(4, 1, 0), {})
    assert out.read_text().count("\n") == 1
    assert (finish(out), finish(out), out.read_bytes()) == ([2, 3, 5], [], WHOLE)


@pytest.mark.parametrize("kept", [0, 1, 33, len(WHOLE) // 2, len(WHOLE)])
def test_a_write_that_ended_at_any_byte_is_completed(out, monkeypatch, kept):
    def full(_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(PRMError, match=r"labels\.jsonl.*No space"):
        patch.setattr(os, "fsync", full)
        finish(out)
    os.truncate(out, kept)
    assert (finish(out), out.read_bytes()) == ([], WHOLE)


@pytest.mark.parametrize("content", [WHOLE[:-1], WHOLE + b"mine\n", WHOLE.replace(b"1", b"7")])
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


def test_overwrite_replaces_only_work_with_other_settings(out):
    finish(out, seed=0)
    for seed, finished in ((0, 6), (1, 0)):
        with open_journal(out, {"seed": seed}, overwrite=True) as journal:
            assert journal.finished == finished


def test_one_command_at_a_time(out):
    with open_journal(out, {}):
        with pytest.raises(InputError, match="Another command"):
            finish(out)
        assert journal_path(out).exists()
    assert not list(out.parent.iterdir())


def test_asking_for_fewer_problems_strands_none(out):
    with open_journal(out, {}) as journal:
        journal.add(pieces(0, 3), {})
        assert list(journal.unfinished(1)) == [1, 2]


def test_a_setting_that_a_later_release_adds_to_a_judge_is_no_change(out):
    finish(out, judges=[{"model": "a"}])
    assert finish(out, judges=[{"model": "a", "new": 1}]) == []
    with pytest.raises(InputError, match=r"judges\.0\.model was 'a'"):
        finish(out, judges=[{"model": "b"}])
