"""Asking a model for whole replies, none of which a failure loses."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path

from prm.policies.base import Completion, Policy, Request, SamplingConfig
from prm.policies.named import open_policy, policy_identity
from prm.policies.reply_cache import ReplyCache, cache_key, prompt_key
from prm.policies.server import ServerPolicy
from prm.settings import is_url

# One reply for each request. The function is told of each further count of them.
Ask = Callable[[Sequence[Request], Callable[[int], None]], list[Completion]]


@contextmanager
def asking(name: str, config: SamplingConfig, out: Path | None, chat: bool = True) -> Iterator[Ask]:
    """Asks a model for replies that are bound for `out`. Until that exists, they are kept beside it.

    Requests with a prefix need more than a `chat` API.
    """
    journal = out and _journal(out)
    decides = (
        config.temperature,
        config.max_new_tokens,
        config.precision,
        config.server.extra,
        config.chat_template_kwargs,
    )
    # Two servers may give one name to different models.
    identity = policy_identity(name, config, chat=True), decides, name if is_url(name) else None
    # The cache closes last: after Ctrl-C, replies still arrive until the policy has closed.
    with closing(ReplyCache(journal)) as cache, open_policy(name, config, chat=chat) as policy:

        def ask(requests: Sequence[Request], done: Callable[[int], None]) -> list[Completion]:
            keys = [cache_key(identity, prompt_key(r.prompt), r.prefix, r.seed, r.greedy) for r in requests]
            found = {key: value for key in keys if (value := cache.get(key))}
            missing = [pair for pair in zip(keys, requests, strict=True) if pair[0] not in found]
            done(len(keys) - len(missing))

            def keep(replies: dict[int, Completion]) -> None:
                cache.put(new := {missing[i][0]: asdict(one.text_only()) for i, one in replies.items()})
                found.update(new)
                done(len(new))

            reply_to(policy, [request for _, request in missing], config, keep)
            return [Completion(**found[key]) for key in keys]

        yield ask
    if out and out.exists():
        forget_replies(out)


def reply_to(
    policy: Policy,
    requests: Sequence[Request],
    config: SamplingConfig,
    keep: Callable[[dict[int, Completion]], None],
) -> None:
    """`keep` gets replies by their requests' numbers: a server's one by one, a local model's in batches."""
    size = 4 * config.server.concurrency if isinstance(policy, ServerPolicy) else config.fewest_at_once

    def keep_one(start: int, number: int, group: list[Completion]) -> None:
        keep({start + number: group[0]})

    for start in range(0, len(requests), size):
        part = requests[start : start + size]
        if isinstance(policy, ServerPolicy):
            policy.generate(part, keep=partial(keep_one, start))
        else:
            keep({number: one for number, (one,) in enumerate(policy.generate(part), start)})


def forget_replies(out: Path) -> None:
    _journal(out).unlink(missing_ok=True)


def _journal(out: Path) -> Path:
    return out.with_name(f"{out.name}.replies")
