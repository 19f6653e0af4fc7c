"""A linear-head PRM as a plain transformers token-classification folder."""

import copy
import json
import logging
from pathlib import Path

import torch
from transformers import AutoModelForTokenClassification, PreTrainedModel

from prm.errors import InputError
from prm.io.files import atomic, follow_umask, read_text
from prm.model.card import Origin, read_origin, write_card
from prm.model.checkpoint import Checkpoint
from prm.model.config import CHECKPOINT_FORMAT_VERSION, ImportConfig, Precision
from prm.model.detection import find_prm, require_prm
from prm.model.export_usage import usage
from prm.model.folders import EXPORT_KEY, TRAINING_FILE, read_spec
from prm.model.precision import DTYPES, PRECISIONS

log = logging.getLogger(__name__)


def export(name: str | Path, out: Path, source: ImportConfig, precision: Precision) -> dict[str, object]:
    """With `auto`, the weights keep their precision, but an adapter is merged in fp32.

    The record of seen problems stays behind, since short prompts can be guessed from their hashes.
    """
    if precision == "int8":
        raise InputError(
            "An export is in fp32, bf16 or fp16. To use int8, choose that precision when you load the model."
        )
    folder = find_prm(name, source)
    if own := read_spec(folder):
        _require_linear(name, own.head.kind)
    elif require_prm(folder, source) == "eurus":  # before its reference is fetched
        _require_linear(name, "implicit")
    if own and own.adapter and precision in ("bf16", "fp16"):
        log.warning(
            "In %s, the LoRA adapter's smaller changes to the weights are rounded away. Check the export "
            "with `prm eval`, or export in fp32.",
            precision,
        )
    elif own and own.adapter:
        precision = "fp32"
    dtype = "auto" if precision == "auto" else DTYPES[precision]
    checkpoint = Checkpoint.load(folder, dtype, source)
    _require_linear(name, checkpoint.spec.head.kind)
    merged = checkpoint.adapter is not None
    checkpoint.merge_adapter()
    classifier = _classifier(checkpoint)
    with atomic(out) as draft:
        classifier.save_pretrained(draft)
        checkpoint.tokenizer.save_pretrained(draft)
        write_card(draft, _origin(name, folder), usage(checkpoint, out.resolve().name))
        follow_umask(draft)
    return {
        "architecture": type(classifier).__name__,
        "precision": PRECISIONS[classifier.dtype],
        "merged_adapter": merged,
        "threshold": checkpoint.spec.threshold,
    }


def _origin(name: str | Path, folder: Path) -> Origin:
    """A checkpoint of format version 1 has no card, but has the summary of its training."""
    record = json.loads(read_text(folder / TRAINING_FILE)) if (folder / TRAINING_FILE).exists() else {}
    return read_origin(folder) or Origin.of("export", name, [], figures=record.get("summary", {}))


def _require_linear(name: str | Path, kind: str) -> None:
    if kind != "linear":
        raise InputError(
            f"{name} has the {kind} head, which a token classifier cannot compute. Use it through prm.Scorer "
            "or `prm serve`, or train with train.head.kind=linear."
        )


@torch.no_grad()
def _classifier(checkpoint: Checkpoint) -> PreTrainedModel:
    """Label 0 has the logit 0, so the softmax at label 1 is our sigmoid. The temperature is folded in."""
    checkpoint.model.backbone.release()
    language_model, head, spec = checkpoint.model.backbone.model, checkpoint.model.head, checkpoint.spec
    config = copy.deepcopy(language_model.config)
    config.id2label, config.label2id = {0: "wrong", 1: "right"}, {"wrong": 0, "right": 1}
    config.token_classification_bias = True
    setattr(
        config,
        EXPORT_KEY,
        spec.model_dump()
        | {"format_version": CHECKPOINT_FORMAT_VERSION, "temperature": 1.0, "adapter": False},
    )
    try:
        with torch.device("meta"):
            classifier = AutoModelForTokenClassification.from_config(config)
    except ValueError:
        raise InputError(
            f"Transformers has no token classifier for the model type {config.model_type}, so this PRM "
            "cannot be exported. Use it through prm.Scorer or `prm serve`."
        ) from None
    setattr(classifier, classifier.base_model_prefix, language_model.base_model)
    layer = classifier.score if hasattr(classifier, "score") else classifier.classifier
    weight, bias = torch.stack([0 * head.weight, head.weight]), torch.cat([0 * head.bias, head.bias])
    layer.weight, layer.bias = (
        torch.nn.Parameter((part / spec.temperature).to(language_model.dtype)) for part in (weight, bias)
    )
    return classifier
