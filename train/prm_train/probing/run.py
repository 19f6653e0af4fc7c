"""A probe's training from start to end. The model only reads, so it needs no DeepSpeed and one device."""

import hashlib
import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from prm.errors import InputError
from prm.evaluation.first_error import passing_threshold
from prm.io.files import remove, writing
from prm.io.readers import Reader
from prm.model.checkpoint import Checkpoint
from prm.model.config import ModelSpec
from prm.model.folders import find_checkpoint, model_identity
from prm.model.heads.probe import described
from prm.model.loading import default_device, load_language_model, release_gpu_memory
from prm.model.precision import place, weight_dtype
from prm.model.reward_model import RewardModel
from prm.model.seen import read_seen, write_seen
from prm.records import Digest, Trace
from prm.results import Result
from prm.runtime.progress import progress
from prm.runtime.resuming import require_outside
from prm_train.config import OF_A_PROBE, TrainConfig
from prm_train.data.steps import excluding
from prm_train.engine.folder import TrainingFolder
from prm_train.engine.job import Job
from prm_train.engine.metrics import METRICS_FILE, Log, metrics_log, read_metrics
from prm_train.models import validation
from prm_train.models.reward_model import Skeleton
from prm_train.probing.cases import Case, Cases
from prm_train.probing.regression import FOLDS, Rows, applied, fit, validate
from prm_train.probing.states import StateStore, open_states, read_states

log = logging.getLogger(__name__)


class ProbePlan(Result):
    """What a dry run found."""

    traces: int
    problems: int
    labelled_steps: int
    truncated_labels: int
    tokens_to_read: int
    layers: list[int]  # to pick from
    stored_mib: float
    skipped_rows: int = 0


class ProbeTraining:
    def __init__(self, model: str | Path, config: TrainConfig, split: str) -> None:
        self.model, self.config, self.skeleton = model, config, Skeleton.of(model, config)
        self.data = Cases(self.skeleton.encoder, self.skeleton.limit(config), config, split)
        depth, layer = (
            self.skeleton.model.config.get_text_config().num_hidden_layers,
            self.skeleton.spec.head.layer,
        )
        if layer and layer > depth:
            raise InputError(f"train.head.layer is {layer}, but the model has {depth} layers.")
        # Earlier layers know little but the words.
        self.layers = (
            [layer] if layer else sorted({math.ceil(depth * eighths / 8) for eighths in range(3, 9)})
        )

    def plan(self, sources: Sequence[Iterable[Trace]]) -> ProbePlan:
        self._draw(sources)
        rows = sum(len(case.targets) or 1 for case in (*self.data.cases, *self.data.carried))
        width = self.skeleton.model.get_output_embeddings().in_features
        return ProbePlan(
            **self._facts(),
            problems=len({case.problem for case in self.data.cases}),
            tokens_to_read=self.data.tokens,
            layers=self.layers,
            stored_mib=rows * len(self.layers) * 2 * width / 2**20,
        )

    def train(self, sources: Sequence[Iterable[Trace]], job: Job) -> None:
        """Train, or go on reading. The summary goes into the folder's record."""
        config, job = self.config, replace(job, out=job.out.absolute())
        require_outside(job.out, self.model, config.carry_to, config.exclude, config.states)
        with writing(job.out), (folder := TrainingFolder(job.out)).open():
            settings = config.but(model=None).fingerprint(*OF_A_PROBE)
            settings |= {
                "model": model_identity(self.model),
                "kind": "training",
                "layers": self.layers,
                "split": self.data.split,
            }
            if not job.overwrite:
                folder.require_same(settings)
            read = Digest()
            self._draw([read.passing(source) for source in sources])
            folder.begin(settings | {"data": str(read)}, job)
            if folder.already_finished():
                log.warning("%s already holds this training, so there is nothing to do.", job.out)
            else:
                folder.finish(self._train(folder, job, settings["model"]))

    def _draw(self, sources: Sequence[Iterable[Trace]]) -> None:
        self.data.draw(list(sources))
        if carry_to := self.config.carry_to:
            self.data.carry(excluding(Reader(carry_to).records(), self.config.exclude), carry_to)

    def _facts(self) -> dict[str, Any]:
        counts = self.data.counts
        return {
            "traces": counts.traces,
            "labelled_steps": counts.labelled,
            "truncated_labels": counts.truncated.total(),
        }

    def _train(self, folder: TrainingFolder, job: Job, identity: str) -> dict[str, Any]:
        config, cases = self.config, [*self.data.cases, *self.data.carried]
        # `auto` may choose another precision on another machine, and what was read is still good.
        name = hashlib.sha256(f"{identity} {config.precision}".encode()).hexdigest()[:16]
        earlier = sum(1 for _ in read_metrics(folder.path)) if (folder.path / METRICS_FILE).exists() else 0
        with (
            open_states(Path(config.states or folder.data, f"{name}.sqlite"), self.layers) as store,
            metrics_log(job, earlier, folder.record) as record,
        ):
            numbers = count(earlier + 1)
            if len(lacking := list(filter(store.lacks, cases))) < len(cases):
                log.warning(
                    "The hidden states of %d of %d traces are stored already.",
                    len(cases) - len(lacking),
                    len(cases),
                )
            if lacking:
                self._read(lacking, store, lambda row: record({"update": next(numbers), **row}))
            spec, weights, facts = self._fit(store)
            record({"update": next(numbers), "validation_loss": facts["validation_loss"]})
        checkpoint = self._load("auto", spec)
        assert checkpoint.model.probe
        checkpoint.model.probe.fitted(*weights)
        checkpoint.save(folder.draft)
        write_seen(
            folder.draft, chain((case.problem for case in cases), read_seen(self.skeleton.folder) or ())
        )
        remove(folder.state / "best-1")  # of a run that was stopped just after this
        folder.commit("best", 1, {})
        computed = sum(row.get("computed_tokens", 0) for row in read_metrics(folder.path))
        return (
            self._facts()
            | facts
            | {
                "labels_after_error": self.data.counts.after_error,
                "labelled_by": dict(self.data.counts.labelled_by),
                "examples": len(self.data.cases),
                "tokens": sum(len(segment) for case in cases for segment in case.segments),
                "computed_tokens": computed,
                "updates": 1,
                "kept_update": 1,
            }
        )

    def _load(self, dtype: torch.dtype | str, spec: ModelSpec) -> Checkpoint:
        language_model, tokenizer = load_language_model(find_checkpoint(self.model), dtype)
        return Checkpoint(RewardModel(language_model.eval(), spec.head), tokenizer, spec)

    def _read(self, cases: list[Case], store: StateStore, record: Log) -> None:
        precision, device = self.config.precision, default_device()
        model = self._load(weight_dtype(precision, device, self.model), self.skeleton.spec).model
        assert model.probe
        place(model, device, precision)
        model.probe.layers = self.layers
        read_states(model, cases, store, self.config.micro_batch_tokens, record)
        del model
        release_gpu_memory()

    def _fit(self, store: StateStore) -> tuple[ModelSpec, tuple[Tensor, Tensor], dict[str, Any]]:
        """The layer with the least loss on held-out problems, and the threshold that suits those."""
        stepped = [case for case in self.data.cases if case.targets]
        tried = {}
        with progress("Fit", len(self.layers)) as bar:
            for layer in self.layers:
                tried[layer] = validate(_rows(stepped, store, layer))
                bar.advance()
        best = tried[layer := min(tried, key=lambda layer: tried[layer].loss)]
        steps = fit(rows := _rows(stepped, store, layer), best.penalty)
        ends = torch.zeros_like(steps)
        if self.data.counts.right_ends:
            of_ends = _rows([case for case in self.data.cases if case.end is not None], store, layer)
            ends = fit(of_ends, validate(of_ends).penalty)
        spec = self.data.counts.trained_spec(
            (old := self.skeleton.spec).but(template=old.template.but(end=""))
        )
        spec = spec.but(head=spec.head.but(layer=layer), threshold=0.5, temperature=1.0)
        found = None
        if fitted := validation.best_threshold(_readings(stepped, best.logits), 1.0):
            threshold, found = fitted
            if self.data.carried and found.clean_accuracy:
                logits = applied(steps, _rows(self.data.carried, store, layer).features)
                threshold = passing_threshold(
                    _readings(self.data.carried, logits).scores(1.0), found.clean_accuracy
                )
            spec = spec.but(threshold=threshold)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(
            applied(steps, rows.features), rows.targets
        )
        return (
            spec,
            (steps, ends),
            {
                "threshold": spec.threshold,
                "temperature": 1.0,
                "final_loss": float(loss),
                "validation_traces": len(stepped),
                "validation_loss": best.loss,
                "validation": found and found.model_dump(),
                "layer": layer,
                "loss_by_layer": {layer: one.loss for layer, one in tried.items()},
            },
        )


def _rows(cases: Sequence[Case], store: StateStore, layer: int) -> Rows:
    """Weighted so that every file has the same share of wrong steps, or its style would tell the label."""
    problems = {
        problem: number for number, problem in enumerate(dict.fromkeys(case.problem for case in cases))
    }
    keys, targets, sources, folds = zip(
        *(
            (keys[place], target, case.source, problems[case.problem] % FOLDS)
            for case in cases
            for keys in [case.keys]
            for place, target in (case.targets if case.end is None else {-1: case.end}).items()
        ),
        strict=True,
    )
    right, files = torch.tensor(targets), torch.tensor(sources)
    weights, overall = torch.ones_like(right), right.mean()
    for own in (files == source for source in files.unique()):
        if 0 < (share := right[own].mean()) < 1:
            weights[own] = right[own] * overall / share + (1 - right[own]) * (1 - overall) / (1 - share)
    return Rows(described(store.sums(keys, layer)), right, weights, torch.tensor(folds))


def _readings(cases: Sequence[Case], logits: Tensor) -> validation.Readings:
    parts = logits.split([len(case.targets) for case in cases])
    return validation.Readings(
        [part.tolist() for part in parts], first_errors=[case.first_error for case in cases]
    )
