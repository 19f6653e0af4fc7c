"""Who may swap the model, and the record of which one is in service."""

import hashlib
import hmac
from dataclasses import dataclass
from pathlib import Path

from prm.data.files import atomic


class AdminKey:
    """Keeps only a digest, because Ray stores and may log a deployment's arguments."""

    def __init__(self, key: str) -> None:
        self._digest = hashlib.sha256(key.encode()).digest()

    def opens(self, authorization: str) -> bool:
        return hmac.compare_digest(self._digest, AdminKey(authorization.removeprefix("Bearer "))._digest)


@dataclass(frozen=True)
class Pointer:
    """A file that names the checkpoint in service, so that a restarted replica loads the current one."""

    path: Path

    def read(self) -> Path:
        return Path(self.path.read_text())

    def write(self, folder: Path) -> None:
        with atomic(self.path) as draft:
            draft.write_text(str(folder.absolute()))
