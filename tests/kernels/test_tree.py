import pytest

from prm_kernels import TreePlan, pack
from prm_kernels.tree import key_index


def test_a_branch_is_predicted_by_its_parent():
    plan = TreePlan([[(5, 6), (7,), (8,)], [(5, 6), (9, 7)]])
    assert plan.input_ids.tolist() == [5, 6, 7, 8, 9, 7]
    assert plan.position_ids.tolist() == [0, 1, 2, 3, 2, 3]
    assert plan.predecessors == [-1, 0, 1, 2, 1, 4]
    assert [run.own for run in plan.runs] == [range(4), range(4, 6)]
    assert key_index(plan.runs).tolist() == [0, 1, 2, 3, 0, 1, 4, 5]


def test_known_segments_come_after_the_flat_tokens():
    plan = TreePlan([[(5, 6), (7,), (8,)], [(5, 6), (9, 7)]], known=[2, 1])
    assert plan.input_ids.tolist() == [8, 9, 7]
    assert plan.position_ids.tolist() == [3, 2, 3]
    assert (plan.known, plan.ends, plan.predecessors) == ([0, 1], [3, 4, 0, 2], [4, 3, 1])
    assert key_index(plan.runs).tolist() == [3, 4, 5, 0, 3, 4, 1, 2]
    with pytest.raises(ValueError, match="must agree"):
        TreePlan([[(5,), (7,)], [(5,), (9,)]], known=[1, 0])


@pytest.mark.parametrize("seed", range(30))
def test_every_trace_reads_back_and_nothing_is_stored_twice(seed, random_traces):
    traces = random_traces(seed)
    plan = TreePlan(traces)
    for trace, path in zip(traces, plan.paths, strict=True):
        tokens = plan.tokens(path)
        assert plan.input_ids[tokens].tolist() == [token for segment in trace for token in segment]
        assert plan.position_ids[tokens].tolist() == list(range(len(tokens)))
        assert [plan.predecessors[token] for token in tokens] == [-1, *tokens[:-1]]
    prefixes = {tuple(trace[: i + 1]) for trace in traces for i in range(len(trace))}
    assert len(plan) == sum(len(prefix[-1]) for prefix in prefixes)


@pytest.mark.parametrize("traces", [[], [[]], [[(1,), ()]]])
def test_empty_input_is_refused(traces):
    with pytest.raises(ValueError, match="at least one"):
        TreePlan(traces)


@pytest.mark.parametrize("seed", range(30))
def test_packing_keeps_every_trace_and_the_budget(seed, random_traces):
    traces = random_traces(seed)
    groups = list(pack(traces, budget=50))
    assert sorted(number for group in groups for number in group) == list(range(len(traces)))
    for group in groups:
        longest = max(sum(map(len, traces[number])) for number in group)
        assert len(TreePlan([traces[number] for number in group])) <= max(50, 2 * longest)


def test_packing_brings_relatives_together():
    a, b = (1,) * 8, (2,) * 8
    assert list(pack([[a, (3,)], [b, (3,)], [a, (4,)], [b, (4,)]], budget=10)) == [[0, 2], [1, 3]]


def test_packing_counts_only_new_tokens_and_learns_from_earlier_groups():
    traces = [[(1,) * 4, (step,) * 3] for step in range(7)]
    groups = []
    for group in pack(traces, budget=9, known=lambda _: int(bool(groups))):
        groups.append(group)
    assert groups == [[0], [1, 2, 3], [4, 5, 6]]


def test_a_prompt_longer_than_the_budget_is_still_shared():
    traces = [[(1,) * 100, (step,) * 10] for step in range(20)]
    assert [len(group) for group in pack(traces, budget=64)] == [10, 10]
