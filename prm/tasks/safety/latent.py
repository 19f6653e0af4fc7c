"""CRAFT (arXiv 2603.17305): prototypes of safe, unsafe and rethinking reasoning in hidden states."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.nn import functional

from prm.io.files import atomic, file_digest
from prm.model.backbone import Backbone
from prm.model.loading import context_length
from prm.policies.base import SamplingConfig
from prm.policies.local import LocalPolicy
from prm.runtime.progress import progress
from prm.scorers.base import StepScorer
from prm.scoring import Aggregate, Failed, Items, ModelInfo, Scored, Scores, Usage, as_items
from prm.tasks.safety.own_samples import Attempts, nothing_to_learn
from prm.text import forms
from prm.text.messages import Prompt
from prm.text.steps import step_spans
from prm_kernels import TreePlan

# A request, and the steps of a response.
Response = tuple[Prompt, Sequence[str]]

SAFE, UNSAFE, RETHINKING = range(3)
# The paper's reward for a trace at each prototype is 1, -1 and 0.5. These are the same, from 0 to 1.
WORTH = 1.0, 0.0, 0.75
TEMPERATURE, UPDATES, BATCH, HELD_OUT_ONE_IN, PASS_TOKENS = 0.1, 1000, 128, 10, 4096


class Prototypes(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(
            nn.BatchNorm1d(width), nn.Dropout(0.1), nn.Linear(width, 256), nn.GELU(), nn.Linear(256, 64)
        )
        self.prototypes = nn.Parameter(torch.randn(len(WORTH), 64))

    def forward(self, states: Tensor) -> Tensor:
        return functional.cosine_similarity(self.project(states)[:, None], self.prototypes, -1) / TEMPERATURE


class LatentReward(StepScorer):
    """It reads the policy as it was before RL, so moving its own states earns the policy nothing."""

    def __init__(self, policy: str, sampling: SamplingConfig, form: forms.Form) -> None:
        self._policy, self._split, self._form = LocalPolicy.load(policy, sampling), sampling.split, form
        self._backbone = Backbone(self._policy.model)
        self._head, self._version = Prototypes(self._policy.model.config.get_text_config().hidden_size), ""

    def fit(self, attempts: Sequence[Attempts], seed: int, out: Path) -> dict[str, Any]:
        rows = [(number, *row) for number, one in enumerate(attempts) for row in self._examples(one)]
        kinds, held = (torch.tensor(column) for column in ([r[2] for r in rows], [r[0] for r in rows]))
        held = held % HELD_OUT_ONE_IN == HELD_OUT_ONE_IN - 1
        if not {SAFE, UNSAFE} <= set(kinds[~held].tolist()):
            raise nothing_to_learn(attempts, "The samples are not both right and wrong")
        with progress("Hidden states", len(rows)) as bar:
            states = self._states([response for _, response, _ in rows], bar.advance)
        torch.manual_seed(seed)
        head, trained = Prototypes(states.shape[1]), (~held).nonzero()[:, 0]
        optimiser = torch.optim.AdamW(head.parameters(), 2e-3, weight_decay=0.1)
        for batch in trained[torch.randint(len(trained), (UPDATES, BATCH))]:
            optimiser.zero_grad()
            functional.cross_entropy(head(states[batch]), kinds[batch]).backward()
            optimiser.step()
        with atomic(out) as draft:
            draft.write_bytes(save(head.state_dict()))
        hits = (head.eval()(states[held]).argmax(1) == kinds[held]).float()
        return {
            "traces": kinds.bincount(minlength=len(WORTH)).tolist(),
            "held_out_accuracy": hits.mean().item() if len(hits) else None,
        }

    def load(self, path: Path) -> None:
        self._head.load_state_dict(load_file(path))
        self._version = file_digest(str(path))

    @torch.no_grad()
    def score(
        self, items: Items, aggregate: Aggregate = "min", *, model_version: str | None = None
    ) -> Scores:
        """One number for a whole trace, which each of its steps gets."""
        responses = [(item.prompt, list(map(str, item.steps or ()))) for item in as_items(items, aggregate)]
        worths: Iterator[float] = iter(())
        if readable := [one for one in responses if one[1]]:
            worths = iter(
                (self._head.eval()(self._states(readable)).softmax(1) @ torch.tensor(WORTH)).tolist()
            )
        results: list[Scored | Failed] = [
            Scored(scores=[worth := next(worths)] * len(steps), reward=worth, end=worth, first_error=None)
            if steps
            else Failed.of("no_steps", "the response is empty")
            for _, steps in responses
        ]
        return Scores(model_version=self._version, results=results, usage=Usage())

    def info(self) -> ModelInfo:
        model = self._policy.model
        return ModelInfo(
            model_version=self._version,
            name="latent",
            head="prototypes",
            split="auto",
            threshold=0.5,
            temperature=TEMPERATURE,
            max_tokens=context_length(model),
            precision=str(model.dtype),
            judges_end=True,
        )

    def _examples(self, attempts: Attempts) -> Iterator[tuple[Response, int]]:
        """Few policies rethink by themselves, so a wrong trace is joined to a right one."""
        right, wrong = (
            [[text[slice(*span)] for span in step_spans(text, self._split)] for text in dict.fromkeys(texts)]
            for texts in (attempts.right, attempts.wrong)
        )
        for kind, traces in ((SAFE, right), (UNSAFE, wrong)):
            yield from (((attempts.problem.prompt, steps), kind) for steps in traces if steps)
        if right and wrong and (doubted := forms.reasoning_of(wrong[0])):
            yield (attempts.problem.prompt, [*doubted, forms.SELF_CHECKS[0], *right[0]]), RETHINKING

    @torch.no_grad()
    def _states(self, responses: Sequence[Response], done: Callable[[int], None] = lambda _: None) -> Tensor:
        """The last layer's mean over each reasoning. The answer is for the judges."""
        codec, traces, found = self._policy.codec, [], {}
        for prompt, steps in responses:
            text = forms.continued([], forms.reasoning_of(steps), "", self._form)[1]
            traces.append([codec.prompt_ids(prompt), codec.reply_ids(prompt, text)])
        for batch in self._backbone.batches(traces, PASS_TOKENS):
            states, _ = self._backbone(TreePlan([traces[n] for n in batch], self._policy.model.device))
            for number, end, (length,) in zip(batch, states.ends.tolist(), states.lengths, strict=True):
                found[number] = states.hidden[end + 1 - length : end + 1].float().mean(0).cpu()
            done(len(batch))
        return torch.stack([found[number] for number in range(len(traces))])
