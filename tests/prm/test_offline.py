"""The Hub's cache without a network."""

import json

import pytest
from huggingface_hub import constants

from prm import InputError
from prm.model.folders import find_checkpoint

COMMIT = "a" * 40
FETCHED = ["config.json", "tokenizer.json", "model.safetensors.index.json"]
FETCHED += [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
LEFT = ["README.md", "LICENSE.txt", "training_args.bin", "consolidated.safetensors", "original/params.json"]


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """As transformers leaves a sharded model: with the list of all its files, and only some of them."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def cache(absent, architecture="LlamaForCausalLM"):
        listed = {name: {"size": 2, "blob_id": COMMIT} for name in FETCHED + LEFT + absent}
        content = json.dumps({"architectures": [architecture]})
        files = {f"snapshots/{COMMIT}/{name}": content for name in FETCHED if name not in absent}
        files[f"trees/{COMMIT}.json"] = json.dumps({"format_version": 1, "files": listed})
        for name, text in (files | {"refs/main": COMMIT}).items():
            (path := tmp_path / "models--someone--model" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return "someone/model"

    return cache


def test_files_that_transformers_does_not_fetch_are_not_missed(cached):
    assert find_checkpoint(cached([])).name == find_checkpoint("someone/model", weights=False).name == COMMIT


@pytest.mark.parametrize("absent", [FETCHED[-1], "tokenizer.json", "prm.json"])
def test_a_missing_part_of_the_model_is_named(cached, absent):
    with pytest.raises(InputError, match=rf"missing \({absent}\)"):
        find_checkpoint(cached([absent]))


def test_a_prm_of_trl_needs_the_file_with_its_separator(cached):
    with pytest.raises(InputError, match=r"missing \(training_args.bin\)"):
        find_checkpoint(cached([], "Qwen2ForTokenClassification"))
