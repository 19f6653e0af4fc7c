"""Asking a model for whole replies, none of which a failure loses."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path

from prm.policies.base import Completion, Request, SamplingConfig
from prm.policies.memory import Memory, memory_key, prompt_key
from prm.policies.named import open_policy, policy_identity
from prm.settings import is_url

# One reply for each request. The function is told of each further count of them.
Ask = Callable[[Sequence[Request], Callable[[int], None]], list[Completion]]


@contextmanager
def asking(name: str, config: SamplingConfig, out: Path | None) -> Iterator[Ask]:
    """Asks a model for replies that are bound for `out`. Until that exists, they are kept beside it."""
    journal = out and _journal(out)
    decides = config.model_dump(include={"temperature": True, "max_new_tokens": True, "server": {"extra"}})
    identity = policy_identity(name, config, chat=True), decides
    chunk = 2 * config.server.concurrency if is_url(name) else config.batch_size
    with open_policy(name, config, chat=True) as policy, closing(Memory(journal)) as memory:

        def ask(requests: Sequence[Request], done: Callable[[int], None]) -> list[Completion]:
            keys = [memory_key(identity, prompt_key(r.prompt), r.seed, r.greedy) for r in requests]
            found = {key: value for key in keys if (value := memory.get(key))}
            missing = [pair for pair in zip(keys, requests, strict=True) if pair[0] not in found]
            done(len(keys) - len(missing))
            for start in range(0, len(missing), chunk):
                part, asked = zip(*missing[start : start + chunk], strict=True)
                replies = [asdict(one.text_only()) for (one,) in policy.generate(asked, done)]
                memory.put(new := dict(zip(part, replies, strict=True)))
                found |= new
            return [Completion(**found[key]) for key in keys]

        yield ask
    if out and out.exists():
        forget_replies(out)


def forget_replies(out: Path) -> None:
    _journal(out).unlink(missing_ok=True)


def _journal(out: Path) -> Path:
    return out.with_name(f"{out.name}.replies")
