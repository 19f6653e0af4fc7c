"""gpt-oss is published with its experts in four bits, in which it cannot train."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import PreTrainedModel
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from prm.model.shards import whole


@torch.no_grad()
def widen_into_shards(model: PreTrainedModel, folder: Path) -> set[str]:
    """One matrix at a time, since transformers would do that only for a whole model. Returns their names."""
    files, found = dict[str, Any](), set[str]()
    for path in folder.glob("model*.safetensors"):
        file = safe_open(path, "pt")
        files |= dict.fromkeys(file.keys(), file)
    for name, weight in model.named_parameters():
        keys = f"{name}_blocks", f"{name}_scales"
        if all(key in files for key in keys):
            found.add(name)
            with whole([weight], written_by=0):
                if torch.distributed.get_rank() == 0:
                    weight.copy_(convert_moe_packed_tensors(*(files[key].get_tensor(key) for key in keys)))
    return found
