"""Loading the weights of a public PRM into our own model, so that its code need not run."""

import logging
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging as transformers_logging

from prm.errors import InputError
from prm.model.config import ImportConfig, ModelSpec, PublicFamily
from prm.model.conventions import EURUS_REFERENCE, EURUS_SCALE, public_spec
from prm.model.encoder import text_ids
from prm.model.folders import EXPORT_KEY
from prm.model.heads.implicit import ImplicitHead
from prm.model.loading import load_language_model
from prm.model.reward_model import RewardModel
from prm.model.shards import whole

log = logging.getLogger(__name__)

_HEAD_LAYERS = ("score.", "classifier.", "v_head.")


def load_public(
    folder: Path, family: PublicFamily, source: ImportConfig, dtype: torch.dtype | str
) -> tuple[RewardModel, PreTrainedTokenizerBase, ModelSpec]:
    if family == "eurus":
        return _load_eurus(folder, source.reference or EURUS_REFERENCE, dtype)
    head, has_output = _scan(folder)
    signs = family in ("math-shepherd", "rlhflow")
    # An output layer that is absent and unused would otherwise be allocated and drawn at random.
    changes = {} if has_output or signs else {"tie_word_embeddings": True}
    with _no_load_report():
        language_model, tokenizer = load_language_model(folder, dtype, **changes)
    for key in ("auto_map", EXPORT_KEY):  # a checkpoint trained on from here is neither
        vars(language_model.config).pop(key, None)
    spec = public_spec(folder, family, source.separator, tokenizer)
    model = RewardModel(language_model, spec.head)
    try:
        model.head.load_state_dict(_sign_rows(language_model, tokenizer) if signs else _head(family, head))
    except KeyError as error:
        raise InputError(f"{folder} lacks the head of the {family} family: it has no {error}.") from None
    except (RuntimeError, ValueError) as error:
        raise InputError(f"The head in {folder} is not that of the {family} family: {error}") from None
    if signs:
        log.warning("Reading %s as a PRM of the %s family.", folder, family)
    return model, tokenizer, spec


def _load_eurus(
    folder: Path, name: str, dtype: torch.dtype | str
) -> tuple[RewardModel, PreTrainedTokenizerBase, ModelSpec]:
    log.warning("Reading %s as an implicit PRM, with the reference %s.", folder, name)
    try:
        reference, its_tokenizer = load_language_model(name, dtype)
    except InputError as error:
        raise InputError(
            f"{error} That is EurusPRM's reference model. To name another, set `reference`."
        ) from None
    language_model, tokenizer = load_language_model(folder, dtype)
    if tokenizer.get_vocab() != its_tokenizer.get_vocab():
        raise InputError(
            f"{folder} and its reference {name} have different vocabularies. Set `reference` to the model "
            "that the PRM was trained from."
        )
    spec = public_spec(folder, "eurus", None, tokenizer)
    model = RewardModel(language_model, spec.head, reference)
    model.head = ImplicitHead(spec.head, weight=EURUS_SCALE)
    return model, tokenizer, spec


def _head(family: PublicFamily, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    if family == "skywork":
        return {"weight": weights["v_head.summary.weight"].flatten(), "bias": weights["v_head.summary.bias"]}
    if family == "qwen":
        inner = {"inner.weight": weights["score.0.weight"], "inner.bias": weights["score.0.bias"]}
        return inner | _difference(weights["score.2.weight"], weights["score.2.bias"])
    layer = "classifier" if "classifier.weight" in weights else "score"
    return _difference(weights[f"{layer}.weight"], weights.get(f"{layer}.bias"))


def _sign_rows(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> dict[str, Tensor]:
    output, rows = model.get_output_embeddings(), [text_ids(tokenizer, sign)[-1] for sign in "-+"]
    with whole(output.parameters()):
        return _difference(output.weight[rows], None if output.bias is None else output.bias[rows])


def _difference(weight: Tensor, bias: Tensor | None) -> dict[str, Tensor]:
    """A softmax over wrong and right is the sigmoid of their difference."""
    if len(weight) != 2:
        raise ValueError(f"it has {len(weight)} labels, not 2.")
    bias = torch.zeros(2) if bias is None else bias
    return {"weight": weight.float().diff(dim=0)[0], "bias": bias.float().diff()}


def _scan(folder: Path) -> tuple[dict[str, Tensor], bool]:
    """The head's weights, and whether there is a language-model head beside them."""
    head: dict[str, Tensor] = {}
    has_output = False
    for path in sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin")):
        try:
            # Both map the file, so only the head is read.
            weights = (
                load_file(path)
                if path.suffix == ".safetensors"
                else torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            )
            head |= {key: value.clone() for key, value in weights.items() if key.startswith(_HEAD_LAYERS)}
        except Exception as error:  # safetensors, zip and pickle share no base class
            raise InputError(
                f"{path} is damaged, or holds more than weights: {type(error).__name__}."
            ) from None
        has_output |= "lm_head.weight" in weights
    return head, has_output


@contextmanager
def _no_load_report() -> Iterator[None]:
    """Transformers would report the head's weights as unexpected."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
