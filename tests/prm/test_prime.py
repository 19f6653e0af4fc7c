"""PRIME's advantages, against values worked out by hand and against the paper's steps on tensors."""

import math
import random

import pytest
import torch

from prm.rl.advantages import ADVANTAGES
from prm.rl.prime import PROCESS_WEIGHT, Tokens, blame, ranking_accuracy, rloo


def tokens(chances, credit, policy=None):
    return Tokens(*([math.log(p) for p in row] for row in (chances, policy or chances)), credit)


def random_groups(rng):
    def sample():
        count = rng.randint(1, 9)
        rows = ([-rng.expovariate(rng.choice([1e-3, 1, 1e3])) for _ in range(count)] for _ in range(2))
        return Tokens(*rows, rng.choice([0, 0, 0.5, 1]))

    return [[sample() for _ in range(rng.randint(2, 5))] for _ in range(rng.randint(1, 3))]


def test_a_wrong_sample_keeps_its_credit_up_to_the_error():
    # The odds against the tokens are 0, 1, 3 and 0.
    group = [tokens([1, 0.9, 0.9], 1), tokens([1, 0.5, 0.25, 1], 0), tokens([1, 0.01], 0.5)]
    ((right, wrong, half),) = blame([group])
    assert right == [1, 1, 1]
    assert wrong == pytest.approx([1, 0.75 - 0.25, -0.75, 0], abs=1e-6)
    assert half == pytest.approx([1, 0], abs=1e-6)


def test_the_reference_counts_where_it_tells_outcomes_better():
    """Both samples open with a rare word, the right one with the rarer."""
    right, wrong = tokens([0.01, 0.9], 1), tokens([0.1, 0.5], 0, policy=[0.1, 0.9])
    assert [ranking_accuracy([[right, wrong]], way) for way in (False, True)] == [0, 1]
    assert blame([[right, wrong]])[0][1] == pytest.approx([1, -1], abs=1e-6)
    assert ranking_accuracy([[right, right]], True) is None


def test_running_on_earns_nothing():
    short, long = (tokens([0.9, 0.01, *[0.999] * more], 0) for more in (0, 500))
    a, b = map(sum, blame([[short, long]])[0])
    assert a < 0 and b < 2 and max(blame([[short, long]])[0][1][2:]) < 0.01


def test_rloo_takes_the_paper_s_steps():
    rng = random.Random(0)
    for groups in (random_groups(rng) for _ in range(50)):
        ratios = [[torch.tensor(one.rewards(True), dtype=torch.float64) for one in group] for group in groups]
        largest = max(row.flip(0).cumsum(0).abs().max() for group in ratios for row in group)
        rows = []
        for group, own in zip(groups, ratios, strict=True):
            k, own = len(group), [PROCESS_WEIGHT * row / (largest + 1e-6) for row in own]
            for one, row in zip(group, own, strict=True):
                process = row * k / (k - 1) - sum(other.mean() for other in own) / (k - 1)
                others = (sum(other.credit for other in group) - one.credit) / (k - 1)
                rows.append(process.flip(0).cumsum(0).flip(0) + one.credit - others)
        flat = torch.cat(rows)
        expected = (flat - flat.mean()) / (flat.std(correction=0) + 1e-6)
        found = [value for group in rloo(groups) for row in group for value in row]
        assert found == pytest.approx(expected.tolist(), abs=1e-6)


@pytest.mark.parametrize("name", [name for name, one in ADVANTAGES.items() if one.of_tokens])
def test_each_token_gets_a_number_and_a_right_sample_no_less_than_its_wrong_twin(name):
    rng = random.Random(1)
    for groups in (random_groups(rng) for _ in range(200)):
        twin = groups[0][0]
        groups[0][:2] = [Tokens(twin.prm, twin.policy, credit) for credit in (0, 1)]
        found = ADVANTAGES[name].of_tokens(groups)
        assert [list(map(len, rows)) for rows in found] == [[len(one.prm) for one in g] for g in groups]
        assert all(math.isfinite(value) for rows in found for row in rows for value in row)
        assert all(low <= high + 1e-9 for low, high in zip(*found[0][:2], strict=True))
