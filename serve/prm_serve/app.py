"""The Ray Serve application: a gateway before the PRM's replicas and any policy."""

import os
import uuid
from typing import Any, TypeVar

import ray
from ray import serve
from ray.serve.config import BackpressureConfig, RequestRouterConfig

from prm.cluster.gpus import actor_options, can_grow, room_for, shared_out
from prm.errors import InputError
from prm.scorers.named import is_remote_critic
from prm.settings import CRITIC_PREFIX, chat_model, is_critic, is_local, is_url
from prm_serve.config import AppConfig, DeployConfig
from prm_serve.replicas.pointer import Pointer, Source
from prm_serve.replicas.replica import Replica
from prm_serve.replicas.sampler import Sampler
from prm_serve.routes.gateway import Gateway
from prm_serve.routes.keys import Keys

Config = TypeVar("Config", bound=AppConfig)

# Beyond the queue: room to refuse requests, and to answer /health and /metrics.
_SPARE_REQUESTS = 256


def deploy(args: DeployConfig) -> Any:
    """For a `serve deploy` file. The keys come from the cluster's environment."""
    if args.policy:
        args.require_usual_search()
    return build(args.model, args, Keys.read(os.environ, args.keys))


def build(model: str, config: AppConfig, keys: Keys, log_collected: bool = False) -> Any:
    if config.models_dir:
        config = config.but(models_dir=config.models_dir.absolute())
    config, first = without_idle_gpus(model, config), Source(_resolved(model), first=True, given=model)
    pointer = Pointer(uuid.uuid4().hex, first)
    both = {"graceful_shutdown_timeout_s": config.drain_seconds, "graceful_shutdown_wait_loop_s": 0.2}
    replicas = serve.deployment(
        Replica,
        ray_actor_options=actor_options(replica_gpus(config)),
        request_router_config=RequestRouterConfig(
            request_router_class="ray.serve.experimental.consistent_hash_router:ConsistentHashRouter"
        ),
        max_ongoing_requests=config.max_queue + _SPARE_REQUESTS,
        max_constructor_retry_count=1,
        health_check_period_s=2,
        **_scale(config),
        **both,
    )
    gateway = serve.deployment(
        serve.ingress()(Gateway),
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=config.max_queue + _SPARE_REQUESTS,
        max_queued_requests=config.max_queue + _SPARE_REQUESTS,
        backpressure_config=BackpressureConfig(retry_after_s=1),
        **both,
    )
    sampler = None
    if policy := config.policy:
        sampler = serve.deployment(
            Sampler,
            ray_actor_options=actor_options(replica_gpus(config) * _policy_needs_gpu(config)),
            max_ongoing_requests=config.max_searches + config.max_candidates + _SPARE_REQUESTS,
            max_constructor_retry_count=1,
            **both,
        ).bind(policy if is_url(policy) or not is_local(policy) else os.path.abspath(policy), config)
    return gateway.bind(replicas.bind(pointer, config), sampler, pointer, config, keys, log_collected)


def _policy_needs_gpu(config: AppConfig) -> bool:
    """It then gets the same share as a replica."""
    return config.has_local_policy and config.sampling.device in (None, "cuda")


def _resolved(model: str) -> str:
    """A link may be moved on before a replica restarts."""
    if is_critic(model) and not is_url(model) and is_local(folder := chat_model(model)):
        return CRITIC_PREFIX + os.path.abspath(folder)  # its own name tells its layout
    return os.path.realpath(model) if is_local(model) else model


def without_idle_gpus(model: str, config: Config) -> Config:
    idle = is_remote_critic(model) and config.gpus is None and not _policy_needs_gpu(config)
    return config.but(gpus=0) if idle else config


def _scale(config: AppConfig) -> dict[str, Any]:
    if not (auto := config.autoscale):
        return {"num_replicas": config.replicas}
    limits = {"min_replicas": config.replicas, "max_replicas": auto.max_replicas}
    delays = {"upscale_delay_s": auto.up_seconds, "downscale_delay_s": auto.down_seconds}
    window = {"look_back_period_s": max(1, min(30, auto.up_seconds)), "metrics_interval_s": 0.5}
    return {
        "autoscaling_config": limits | delays | window | {"target_ongoing_requests": auto.target_requests}
    }


def require_gpus(config: AppConfig) -> None:
    """Ray would wait for ever to place a replica."""
    policy = _policy_needs_gpu(config)
    if (share := replica_gpus(config)) and room_for(share) < config.replicas + policy:
        present = ray.cluster_resources().get("GPU", 0)
        rule = " All the GPUs of a replica must be on one node." if share > 1 else ""
        raise InputError(
            f"{config.replicas} replicas{' and the policy' * policy} with serve.gpus={share:g} do not fit "
            f"{present:g} GPUs. Lower serve.replicas or serve.gpus.{rule}"
        )


def replica_gpus(config: AppConfig, private: bool = False) -> float:
    """Ray counts only the GPUs in CUDA_VISIBLE_DEVICES, and shows each replica its own.

    Nothing else runs on a `private` Ray, so there the replicas share out all its GPUs.
    """
    for device in (config.device, config.sampling.device if config.has_local_policy else None):
        if device not in (None, "cpu", "cuda", "mps"):
            raise InputError(
                f"On a cluster, Ray chooses the GPU, so the device must be cuda or cpu, not {device}."
            )
    if config.gpus is not None:
        return config.gpus
    if config.device not in (None, "cuda"):
        return 0
    present, policy = ray.cluster_resources().get("GPU", 0), _policy_needs_gpu(config)
    if private:
        most = config.max_replicas + policy
        return present // most or (present and shared_out(most, present))
    if not present:  # only a request for a GPU makes an autoscaler start a node with one
        return int(config.device == "cuda" or can_grow())
    return shared_out((config.replicas if can_grow() else config.max_replicas) + policy, present)
