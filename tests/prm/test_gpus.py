"""Asking for GPUs, on a real Ray that is told of some that do not exist."""

import os
import time

import pytest
import ray

from prm import InputError, PRMError
from prm.cluster import local_ray
from prm.cluster.actors import count_workers, place
from prm.labelling.config import LabelRunConfig
from prm_serve.app import replica_gpus, require_gpus
from prm_serve.config import AppConfig
from prm_train.selfplay.config import SelfPlayConfig
from prm_train.selfplay.placement import placed
from prm_train.selfplay.setup import Placement, ServiceNeeds
from prm_train.settings import TrainingSettings

EIGHT = [str(number) for number in range(10, 18)]


def seen_by_workers(count, share, cluster=None, **options):
    class Worker:
        def __init__(self, threads):
            self.seen = os.environ["CUDA_VISIBLE_DEVICES"]

        def placed(self):
            return self.seen

        load = placed

    actors = place(Worker, (), count, share, "label", cluster, **options)
    seen = ray.get([actor.placed.remote() for actor in actors])
    for actor in actors:
        ray.kill(actor)
    return [names.split(",") if names else [] for names in seen]


def wait_for_free(gpus):
    deadline = time.monotonic() + 60
    while ray.available_resources().get("GPU", 0) != gpus:
        assert time.monotonic() < deadline
        time.sleep(0.1)


class TestOnEightGpus:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def _ray(cls):
        with local_ray(",".join(EIGHT), num_cpus=1):
            yield

    @pytest.fixture(autouse=True)
    def _all_free(self):
        wait_for_free(8)

    def test_a_worker_sees_only_the_gpus_that_it_asked_for(self):
        assert seen_by_workers(1, 0) == [[]]
        first, second = seen_by_workers(count_workers(0, 4), 4)
        assert len(first) == 4 and sorted(first + second) == EIGHT

    def test_what_cannot_fit_is_refused(self):
        for count, share in (3, 3), (9, 0.75):
            with pytest.raises(InputError, match="do not fit the 8"):
                seen_by_workers(count, share)
            with pytest.raises(InputError, match="do not fit 8 GPUs"):
                require_gpus(AppConfig(replicas=count, gpus=share))
        require_gpus(AppConfig(replicas=2, gpus=4))

    def test_replicas_share_out_a_private_ray_and_take_one_gpu_of_the_user_s(self):
        assert [replica_gpus(AppConfig(replicas=n), private=True) for n in (1, 3, 16)] == [8, 2, 0.5]
        assert [replica_gpus(AppConfig(replicas=n)) for n in (1, 3, 16)] == [1, 1, 0.5]
        assert replica_gpus(AppConfig(device="cpu"), private=True) == 0

    def test_self_play_takes_the_gpus_of_its_ranks_and_service_from_the_user_s_ray(self):
        with placed(SelfPlayConfig(cluster="auto"), 4, ServiceNeeds(2)) as (_, placement):
            wait_for_free(2)
            workers = [name for names in seen_by_workers(count_workers(None, None), None) for name in names]
        assert placement.held and sorted([*placement.gpus[:4], *placement.service, *workers]) == EIGHT

    def test_self_play_shares_gpus_where_ray_would_have_none_left(self, caplog):
        with placed(SelfPlayConfig(cluster="auto"), 8, ServiceNeeds(1)) as (_, placement):
            assert not placement.held and "too few free GPUs" in caplog.text


def test_a_cluster_that_can_grow_is_asked_for_gpus(monkeypatch, caplog):
    monkeypatch.setenv("RAY_NODE_TYPE_NAME", "headgroup")  # as KubeRay starts a head
    monkeypatch.setattr("prm.cluster.actors.GROWTH_SECONDS", 0)
    with local_ray(num_cpus=1, num_gpus=0):
        assert [replica_gpus(AppConfig(**given)) for given in ({}, {"gpus": 0}, {"device": "cpu"})] == [
            1,
            0,
            0,
        ]
        with pytest.raises(PRMError, match="no place for 2 of 2 workers with 1 GPUs each"):
            seen_by_workers(2, None, "auto")
    assert "Waiting for the cluster to grow" in caplog.text


@pytest.mark.parametrize(
    ("gpus", "nproc", "needs", "given", "workers", "service", "sampling"),
    [
        (8, 4, ServiceNeeds(1), {}, 3, "7", "654"),
        (8, 2, ServiceNeeds(4), {"workers": 1, "gpus": 2}, 1, "7654", "32"),
        (8, 1, ServiceNeeds(1), {"problems": 2}, 2, "7", "65"),
        (8, 1, ServiceNeeds(1), {"workers": 0}, 0, "7", ""),
        (8, 1, None, {}, None, "", ""),
        (2, 1, ServiceNeeds(1), {}, 0, "1", ""),
        (2, 2, ServiceNeeds(1), {"workers": 4}, 4, "1", "01"),
        (1, 1, ServiceNeeds(1), {"workers": 2}, 2, "0", "0"),
        (0, 2, ServiceNeeds(1), {}, 0, "", ""),
    ],
)
def test_self_play_divides_this_machine(monkeypatch, gpus, nproc, needs, given, workers, service, sampling):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    with placed(SelfPlayConfig(**given), nproc, needs) as (config, placement):
        assert (config.workers, placement.service, placement.workers) == (workers, (*service,), (*sampling,))


def test_a_prm_in_the_first_rank_s_process_goes_on_its_own_gpu(tmp_path):
    with TrainingSettings().start_service(tmp_path, tmp_path, Placement(("4", "6"), ("6",))) as service:
        assert service.connect.args[-1].device == "cuda:1"


def test_shares_that_make_no_sense():
    for settings, values, cause in [
        (AppConfig, {"gpus": 1.5}, "whole number"),
        (LabelRunConfig, {"workers": 1, "gpus": 2.5}, "whole number"),
        (AppConfig, {"gpus": 0, "device": "cuda"}, "gpus=0 means CPUs"),
    ]:
        with pytest.raises(InputError, match=cause):
            settings.checked(values)
