"""vLLM, in its own environment. It reads a job on each line, and answers with its seconds and results."""

import json
import os
import sys
import time

# Without the first five, it reports its usage and contacts a public address.
os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_KVCACHE_SPACE": "3",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # it logs to stdout
    from vllm import LLM, PoolingParams, SamplingParams

    folder, runner, dtype = sys.argv[1:]
    llm = LLM(
        folder,
        runner=runner,
        dtype=dtype,
        distributed_executor_backend="uni",
        enforce_eager=True,
        enable_prefix_caching=True,
        generation_config="vllm",
    )

    def score(traces: list[dict], last_only: bool) -> list[list[float]]:
        """With its prefix cache on, it returns only the tokens that it had to compute."""
        outputs = llm.encode(
            [{"prompt_token_ids": trace["ids"]} for trace in traces],
            PoolingParams(skip_reading_prefix_cache=not last_only),
            pooling_task="token_classify",
            use_tqdm=False,
        )
        ends = [[-1] if last_only else trace["ends"] for trace in traces]
        return [output.outputs.data[at, 1].tolist() for output, at in zip(outputs, ends, strict=True)]

    def sample(prefixes: list[list[int]], **settings: object) -> list[int]:
        prompts = [{"prompt_token_ids": ids} for ids in prefixes]
        outputs = llm.generate(prompts, SamplingParams(**settings), use_tqdm=False)
        return [len(one.token_ids) for output in outputs for one in output.outputs]

    for job in map(json.loads, sys.stdin):
        llm.reset_prefix_cache()
        work, start = score if runner == "pooling" else sample, time.perf_counter()
        results = [one for call in job["calls"] for one in work(call, **job["settings"])]
        print(json.dumps([time.perf_counter() - start, results]), file=replies, flush=True)


if __name__ == "__main__":
    main()
