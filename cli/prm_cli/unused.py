"""Refuses a command-line setting that would change nothing. A recipe file may hold such settings."""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path

from prm.errors import InputError
from prm.labelling.config import LabelConfig
from prm.model.folders import read_spec
from prm.searching.methods import METHODS
from prm.settings import is_critic, is_url
from prm_recipes.recipe import Recipe
from prm_train.config import OF_A_PROBE

_STRATEGIES = {"stop_at_error": "every_step", "doubt": "bisect", "searches": "tree", "positions": "positions"}

_OF_CHATS = "sampling", "search", "methods", "max_candidates", "max_completion_tokens", "max_searches"

# Keys or whole sections, and when they do nothing.
_Unused = Iterator[tuple[Iterable[str], str]]


def require_used(typed: Iterable[str], args: Namespace, recipe: Recipe) -> None:
    for key in typed:
        for names, reason in _unused(args, recipe):
            if any(f"{key}.".startswith(f"{name}.") for name in names):
                raise InputError(f"{key} has no effect {reason}. Leave it out.")


def _unused(args: Namespace, recipe: Recipe) -> _Unused:
    yield from _by_strategy("label", recipe.label)
    yield from _by_scorer(args, recipe)
    if recipe.environment is None:
        yield ["sampling.max_turns"], "without --environment"
    yield ["data.group"] * (args.handler != "run"), "outside `prm run`"
    if args.handler == "train":
        yield from _by_objective(args, recipe)
    if args.handler == "audit":
        used = {"reviewer", *["rollouts"] * bool(args.policy)} if args.model else set()
        yield (
            [f"label.{name}" for name in type(recipe.label).model_fields.keys() - used],
            "in this audit: label.reviewer needs --model, label.rollouts also needs --policy, and "
            "an audit reads no other label setting",
        )
        yield ["sampling"] * (not args.policy), "without --policy"
    if args.handler == "run":
        names = ["method", "n", "sure", "curve", "compare"]
        yield (
            [f"search.{name}" for name in names],
            "in `prm run`, whose search has a fixed method and takes its size from evaluate.n",
        )
        if recipe.policy != "tiny":
            yield ["tiny"], "unless the policy is `tiny`"
    elif args.handler == "search":
        yield from _by_method(recipe)
    yield from _by_service(args, recipe)
    if args.handler in ("label", "search") and recipe.policy and not is_url(recipe.policy):
        yield ["sampling.server"], "unless the policy is a URL"
    if config := recipe.selfplay:
        yield from _by_strategy("selfplay.label", config.label)
        names = ["kl", "clip_ratio"] if config.objective == "dpo" else ["dpo_beta", "dpo_lm_loss_weight"]
        yield [f"selfplay.{name}" for name in names], f"with the objective {config.objective}"
        yield ["selfplay.prime"] * (not config.prime_training), f"with the advantage {config.advantage}"


def _by_service(args: Namespace, recipe: Recipe) -> _Unused:
    chat = [f"serve.{name}" for name in _OF_CHATS]
    if args.handler != "serve":
        yield ["serve.model", "serve.policy", "serve.keys", *chat], "outside `prm serve`"
        return
    config = recipe.service
    if not config.policy:
        yield ["sampling", "search", *chat], "without --policy"
    if config.has_local_policy:
        yield ["sampling.server", "serve.sampling.server"], "unless the policy is a URL"
    yield (
        [f"{start}search.{name}" for start in ("", "serve.") for name in ("curve", "compare")],
        "in `prm serve`",
    )


def _by_method(recipe: Recipe) -> _Unused:
    methods = recipe.search.methods
    read = {name for method in methods for name in METHODS[method].settings}
    yield [f"search.{name}" for name in {"width", "sure"} - read], f"with the method {' or '.join(methods)}"


def _by_scorer(args: Namespace, recipe: Recipe) -> _Unused:
    given = recipe.serve.model if args.handler == "serve" else getattr(args, "model", None)
    models = given if isinstance(given, list) else [given]
    critics = models if args.handler == "critique" else list(filter(is_critic, models))
    if not critics:
        yield ["scorer.critic", "serve.critic"], "unless the model is a critic"
    elif not any(map(is_url, critics)):
        yield ["scorer.critic.server", "serve.critic.server"], "unless the critic is a URL"
    if args.handler == "critique":
        yield ["scorer.critic.votes"], "in `prm critique`, where --attempts sets the number of replies"


def _by_strategy(section: str, config: LabelConfig) -> _Unused:
    names = [f"{section}.{key}" for key, strategy in _STRATEGIES.items() if strategy != config.strategy]
    names += [f"{section}.rollouts"] * (config.strategy == "outcome")
    yield names, f"with the strategy {config.strategy}"


def _by_objective(args: Namespace, recipe: Recipe) -> _Unused:
    spec = read_spec(Path(args.model or recipe.train.model or "."))
    if (
        args.objective == "prm"
        and (head := recipe.train.head or (spec and spec.head))
        and head.kind == "probe"
    ):
        yield (
            [f"train.{key}" for key in type(recipe.train).model_fields if key not in OF_A_PROBE],
            "on a probe",
        )
    used = {"sampling.split", "safety.form"} if args.objective == "prm" else {"sampling.chat_template_kwargs"}
    if args.objective == "sft" and recipe.warm_start and recipe.warm_start.target_accuracy:
        used = {"sampling", "verifier", "safety", "problems.validation"}
    names = ["verifier", "environment"] * ("verifier" not in used) + ["policy"] * (
        args.objective == "prm" or bool(args.model)
    )
    for section in {"sampling", "safety", "problems"} - used:
        names += {f"{section}.{key}" for key in type(getattr(recipe, section)).model_fields} - used
    yield (
        names,
        f"with --objective {args.objective}"
        + " and no warm_start.target_accuracy" * (args.objective == "sft" and "sampling" not in used),
    )
