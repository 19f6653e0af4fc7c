"""For `prm doctor`: the sampler and a few updates, on a small random model, against plain transformers."""

from contextlib import closing
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from prm.model.loading import load_language_model
from prm.policies.base import Request, SamplingConfig
from prm.policies.local import LocalPolicy
from prm_train.config import EngineConfig
from prm_train.engine.engine import Engine
from prm_train.engine.ranks import run_on_ranks
from prm_train.models.policy import TrainedPolicy
from prm_train.objectives.base import Example
from prm_train.objectives.sft import SFTObjective

# Of a relative error, after many layers and updates.
TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 5e-2}
UPDATES, LR = 3, 1e-3


@torch.no_grad()
def sampler_error(folder: Path, device: str, precision: str) -> float:
    """Of the sampled tokens' log-probabilities, against their spread."""
    policy = LocalPolicy.load(
        folder,
        SamplingConfig.checked(
            {"device": device, "precision": precision, "max_new_tokens": 24, "temperature": 1}
        ),
    )
    plain, _ = load_language_model(folder)
    samples = [
        one for group in policy.generate([Request("1 + 2" * n, n=4) for n in (1, 30)]) for one in group
    ]
    ours = torch.tensor([value for one in samples for value in one.logprobs or ()])
    theirs = torch.cat(
        [_logprobs(plain, [*(one.prompt_ids or ())], [*(one.token_ids or ())]) for one in samples]
    )
    return float((ours - theirs).norm() / (theirs - theirs.mean()).norm())


def training_errors(folder: Path, ranks: int, precision: str, stages: list[int]) -> list[float]:
    """For each ZeRO stage, the worst error in a loss or a gradient's norm."""
    configs = [
        EngineConfig.checked(
            {
                "zero": stage,
                "precision": precision,
                "lr": LR,
                "warmup": 0,
                "schedule": "constant",
                "micro_batch_tokens": 200,
            }
        )
        for stage in stages
    ]
    # Apart, a GPU's fault cannot take the report with it.
    found = run_on_ranks(partial(_trained, folder, configs), ranks, apart=torch.cuda.is_available())
    model, _ = load_language_model(folder)
    optimiser, rows = torch.optim.AdamW(model.parameters(), LR, weight_decay=0), []
    for _ in range(UPDATES):
        loss = -torch.cat([_logprobs(model, *map(list, one.segments)) for one in _batch()]).mean()
        loss.backward()
        rows.append([loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()])
        optimiser.step()
        optimiser.zero_grad()
    return (torch.tensor(found) / torch.tensor(rows) - 1).abs().amax((1, 2)).tolist()


def _trained(folder: Path, configs: list[EngineConfig]) -> list[list[list[float]]]:
    found = []
    for config in configs:
        policy = TrainedPolicy(folder, config, 0, None)
        with closing(Engine(SFTObjective(policy.backbone), config, UPDATES)) as engine:
            rows = [engine.update(_batch()) for _ in range(UPDATES)]
            engine.loss(_batch())
            engine.write(partial(policy.save, folder / "trained"))
        found.append([[row["loss"], row["grad_norm"]] for row in rows])
    return found


def _batch() -> list[Example]:
    """Pairs of responses share a prompt."""
    return [
        Example([(3 + n // 2,) * 40, tuple(3 + (n * i) % 11 for i in range(9 + 7 * n))]) for n in range(8)
    ]


def _logprobs(model: torch.nn.Module, prompt: list[int], response: list[int]) -> Tensor:
    logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(1).gather(1, torch.tensor(response)[:, None])[:, 0]
