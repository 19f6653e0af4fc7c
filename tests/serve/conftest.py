import httpx
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from prm import Client, Scorer
from prm_serve.background import background_service
from prm_serve.config import ServeConfig
from tests.prm.test_public import qwen
from tests.processes import below, titled

API_KEY = "an-api-key-0b5f"
ITEM = {"prompt": "7 + 5 - 3", "steps": ["7 + 5 = 12", "12 - 3 = 9"]}


def metric(http, name, **labels):
    """The sum of the samples that have these labels."""
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def deployed(service, name=""):
    """The processes of the gateway and the replicas, or of one kind."""
    return titled(f"ServeReplica:prm:{name}", below(service.pid))


@pytest.fixture(scope="package")
def models(make_prm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed, name in enumerate(["a", "b", "corrupt"]):
        make_prm(folder / name, seed, end="<eos>")
    (folder / "corrupt" / "model.safetensors").write_text("junk")
    return folder


@pytest.fixture(scope="package")
def qwen_reference(models, small_model):
    """Puts a PRM in Qwen's layout among the models; gives its authors' ids and scores for one trace."""
    (models / "qwen").mkdir()
    with torch.no_grad():
        ids, scores = qwen(models / "qwen", small_model, pickled=False)
    return ids, scores.tolist()


@pytest.fixture(scope="package")
def local(models):
    return {name: Scorer.load(models / name) for name in "ab"}


@pytest.fixture(scope="package")
def service(models):
    config = ServeConfig(port=0, replicas=2, micro_batch_tokens=64, batch_wait_ms=20, models_dir=models)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRM_API_KEY", API_KEY)
        with background_service(models / "a", config) as running:
            patch.undo()
            yield running


@pytest.fixture
def client(service):
    with Client(service.url, api_key=API_KEY, admin_key=service.admin_key, retries=9) as client:
        yield client
        client.swap("a")


@pytest.fixture
def http(service):
    headers = {"Authorization": f"Bearer {API_KEY}", "Content-Type": "application/json"}
    with httpx.Client(base_url=service.url, headers=headers, timeout=120, trust_env=False) as http:
        yield http


@pytest.fixture
def keyed_url(service):
    return service.url.replace("//", f"//{API_KEY}@")
