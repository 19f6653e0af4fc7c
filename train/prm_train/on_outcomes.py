"""Training an implicit PRM: a language model that learns from outcomes alone."""

import shutil
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path
from typing import Any

from prm.errors import OneSided
from prm.model.config import ModelSpec
from prm.model.detection import holds_prm
from prm.model.encoder import Encoder
from prm.model.folders import find_checkpoint
from prm.model.heads.implicit import ImplicitHead
from prm.model.seen import SEEN_FILE
from prm.model.shards import Whole, whole
from prm.records import Trace
from prm_train.config import ClassWeights, TrainConfig
from prm_train.data.steps import PARAGRAPH_SHARE, StepEncoder
from prm_train.data.store import Store
from prm_train.engine.engine import Engine
from prm_train.engine.fit import Check
from prm_train.models import implicit
from prm_train.models.reward_model import Skeleton, load_reward_model
from prm_train.objectives.implicit import BETA_TOKENS, ImplicitObjective, TracePair, trace_pairs
from prm_train.on_steps import PAIRS_FILE, PRMTraining

# So many of the first traces show whether a blank line parts the steps.
SHOWN_TRACES = 100


class ImplicitTraining(PRMTraining):
    method = "training on outcomes, as an implicit PRM"

    def __init__(self, model: str | Path, config: TrainConfig, split: str = "auto") -> None:
        usual = {"loss": "outcome", "lm_loss_weight": 0.0}
        super().__init__(model, config.but(**usual).but(**config.given()), split)

    def copies(self) -> dict[str, int]:
        spec = Skeleton.of(self.model, self.config).spec
        return {"references": spec.stores_reference or not (spec.adapter or self.config.lora)}

    def encode(self, records: Iterable[Trace], folder: Path) -> dict[str, Any]:
        skeleton, rest = Skeleton.of(self.model, self.config), iter(records)
        first, spec = list(islice(rest, SHOWN_TRACES)), skeleton.spec
        if not holds_prm(skeleton.folder, self.config) and _has_paragraphs(first, self.split):
            spec = spec.but(template=spec.template.but(later_step_start="\n\n"))
        encoder = Encoder(skeleton.encoder.tokenizer, spec.template, skeleton.encoder.rows)
        counted = StepEncoder(encoder, skeleton.limit(self.config), self.config, self.split)
        notes = self.stored(counted, chain(first, rest), skeleton.folder, spec, folder)
        if self.config.loss == "dpo":
            problems = enumerate(self.parts(folder)[0].problems())
            pairs = ((number, pair) for number, problem in problems for pair in trace_pairs(problem))
            if not Store.write(folder / PAIRS_FILE, TracePair, pairs).index.examples:
                raise OneSided(
                    "train.loss is dpo, but no problem has both a right and a wrong trace. "
                    "Give several traces for each problem, or use the loss `outcome`."
                )
        usual = min(1.0, round(BETA_TOKENS * counted.labelled / counted.step_tokens, 4))
        notes["facts"]["beta"] = self.config.beta or usual
        return notes

    def examples(self, folder: Path) -> Store[Any]:
        return Store(folder / PAIRS_FILE, TracePair) if self.config.loss == "dpo" else self.parts(folder)[0]

    def start(self, notes: dict[str, Any], folder: Path, seed: int) -> None:
        self.spec, self.beta = ModelSpec(**notes["spec"]), notes["facts"]["beta"]
        self.data, self.held_out = folder, self.parts(folder)[1]
        self.checkpoint = load_reward_model(self.model, self.spec, self.config, seed)
        self.unfitted = self._unfitted()
        self.objective = ImplicitObjective(
            self.checkpoint.model, self.beta, ClassWeights(**notes["weights"]), self.config.lm_loss_weight
        )

    def _unfitted(self) -> implicit.Calibration:
        """For too few held-out outcomes. A PRM goes on scoring as it did, or it would lose all it knew."""
        asked, head = self.spec.head.reference, self.checkpoint.model.head
        own = bool(head.config.reference)
        if holds_prm(find_checkpoint(self.model, weights=False), self.config) and asked in (None, own):
            with whole(head.parameters()):
                return implicit.Calibration(own, head.weight.item(), head.bias.item(), self.spec.threshold)
        return implicit.Calibration(asked is not False, self.beta, 0.0)

    def check(self, engine: Engine[Any]) -> Check:
        lowest, correct = implicit.read(engine, self.checkpoint.model, self.held_out)
        ways = [one for way in lowest if (one := implicit.calibrate(way, lowest[way], correct))]
        asked = self.spec.head.reference
        chosen = min(
            (one for one in ways if asked in (None, one.reference)),
            key=lambda one: one.loss or 0,
            default=self.unfitted,
        )
        aurocs = {"with_reference" if one.reference else "without_reference": one.auroc for one in ways}
        facts = {
            "reference": chosen.reference,
            "threshold": chosen.threshold,
            "temperature": 1.0,
            "validation_loss": chosen.loss,
            "outcome_auroc": aurocs or None,
            "head": (chosen.weight, chosen.bias),
        }
        metrics = {} if chosen.loss is None else {"validation_loss": chosen.loss}
        merit = -chosen.loss if chosen.loss is not None and self.config.keep == "best_loss" else None
        return Check(self.first_check(engine.updates), metrics, merit, facts)

    def save(self, folder: Path, check: Check, whole: Whole) -> None:
        head = self.spec.head.but(reference=check.facts["reference"])
        self.checkpoint.spec = self.spec.but(head=head, threshold=check.facts["threshold"], temperature=1.0)
        self.checkpoint.save(folder, whole, ImplicitHead(head, 1, *check.facts["head"]))
        shutil.copyfile(self.data / SEEN_FILE, folder / SEEN_FILE)


def _has_paragraphs(traces: list[Trace], split: str) -> bool:
    if any(rule.startswith(("paragraphs", "turns")) for rule in (split, *(one.split for one in traces))):
        return True
    blank = sum("\n\n" in one.text for one in traces)
    steps = [step for one in traces for step in one.steps]
    return 2 * blank > len(traces) or sum("\n" in step for step in steps) > PARAGRAPH_SHARE * len(steps)
