import random
import tracemalloc
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prm_kernels import TreePlan, pack
from prm_train.config import FitConfig
from prm_train.data.batches import batches, micro_batches
from prm_train.data.store import KEYS, Store, problem_number
from prm_train.objectives.base import Example
from prm_train.objectives.steps import StepExample


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(1, 30)), min_size=1, max_size=150),
    st.sampled_from([{"batch_size": 1}, {"batch_size": 16}, {"batch_tokens": 200}]),
)
def test_an_epoch_has_each_trace_once_and_keeps_problems_whole(tmp_path_factory, rows, limit):
    examples = [
        StepExample([[key], [n] * length], [0.25], True, None) for n, (key, length) in enumerate(rows)
    ]
    path = tmp_path_factory.mktemp("store") / "rows.arrow"
    store = Store.write(path, StepExample, [(example.segments[0][0], example) for example in examples])

    def fits(numbers):
        tokens = sum(rows[n][1] + 1 for n in numbers)
        return len(numbers) <= limit.get("batch_size", 999) and tokens <= limit.get("batch_tokens", 9999)

    epoch = list(batches(store.index, FitConfig(**limit), seed=1))
    assert sorted(n for batch in epoch for n in batch) == list(range(len(rows)))
    assert all(map(fits, epoch))
    for key in {key for key, _ in rows}:
        own = {n for n, row in enumerate(rows) if row[0] == key}
        assert not fits(own) or any(own <= set(batch) for batch in epoch)
    with store.open() as take:
        assert all(take(batch) == [examples[n] for n in batch] for batch in epoch)


def numbered(path, count):
    return Store.write(
        path, Example, ((problem_number(str(n // 2)), Example([[n] * 50])) for n in range(count))
    )


def test_a_problem_stays_on_its_side_of_the_split(tmp_path):
    def sides(store, most=1000):
        return [
            {problem[0].segments[0][0] // 2 for problem in side.problems()} for side in store.split(0.3, most)
        ]

    store = numbered(tmp_path / "all.arrow", 400)
    training, held_out = sides(store)
    assert 40 < len(held_out) < 80 and training == set(range(200)) - held_out
    assert sides(numbered(tmp_path / "fewer.arrow", 100))[1] == held_out & set(range(50))
    training, capped = sides(store, most=21)
    assert capped < held_out and (len(training), len(capped)) == (190, 10)
    alone = Store.write(tmp_path / "one.arrow", Example, [(KEYS // 100, Example([[1]]))])
    assert [side.index.examples for side in alone.split(0.3, 10)] == [1, 0]


def test_only_the_index_grows_with_the_data(tmp_path):
    def peak(count):
        tracemalloc.start()
        store = numbered(tmp_path / f"{count}.arrow", count)
        with store.open() as take:
            assert sum(len(take(batch)) for batch in batches(store.index, FitConfig(max_steps=5), 0)) == 160
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(200)
    assert (peak(21_000) - peak(1000)) / 20_000 < 100  # bytes; an example in memory takes over 600


@pytest.mark.parametrize("budget", [700, 100_000])
@pytest.mark.parametrize("ranks", [2, 8])
def test_ranks_get_equal_shares_of_the_tokens_to_compute(ranks, budget):
    rng = random.Random(0)
    traces = [[[p] * 100, [n] * rng.randint(5, 80)] for p in range(32) for n in range(rng.randint(1, 16))]
    groups = micro_batches(partial(pack, traces), budget, ranks)
    costs = [len(TreePlan([traces[n] for n in group])) for group in groups]
    assert sorted(n for group in groups for n in group) == list(range(len(traces)))
    assert max(costs) <= budget
    waited = sum(max(costs[first : first + ranks]) * ranks for first in range(0, len(costs), ranks))
    assert sum(costs) / waited > 0.88
