"""What an export's model card says of using it with transformers alone."""

import json

from prm.model.checkpoint import Checkpoint
from prm.model.encoder import Encoder
from prm.model.folders import EXPORT_KEY

_PROMPT, _STEPS = "7 + 5 - 3", ["7 + 5 = 12", "12 - 3 = 8"]

_CODE = """\
With transformers alone, a score is the softmax at label 1, at the step's last token.
Tokenise the prompt and each step alone, as in training:

```python
import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer

folder = {folder!r}
tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForTokenClassification.from_pretrained(folder).eval()


def score(prompt, steps):
    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)

    ids, ends = {opening} + encode(prompt) + {prompt_end}, []
    for step in steps:
        ids += encode(step) + {step_end}
        ends.append(len(ids) - 1)
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0, ends].float().softmax(-1)[:, 1].tolist()


print(score({prompt!r}, {steps!r}))
```
"""

_EXAMPLE = """\
It keeps the input format of the PRM that it started from, given under `{key}` in `config.json`. These are the
segments of a prompt and two steps:

```json
{segments}
```
"""


def usage(checkpoint: Checkpoint, name: str) -> str:
    encoder = Encoder(checkpoint.tokenizer, checkpoint.spec.template)
    if encoder.template.tokenise != "apart":
        segments = [checkpoint.tokenizer.decode(list(ids)) for ids in encoder.encode(_PROMPT, _STEPS)]
        return _EXAMPLE.format(key=EXPORT_KEY, segments=json.dumps(segments, indent=2, ensure_ascii=False))
    opening, prompt_end, step_end = encoder.fixed_ids
    return _CODE.format(
        folder=name, opening=opening, prompt_end=prompt_end, step_end=step_end, prompt=_PROMPT, steps=_STEPS
    )
