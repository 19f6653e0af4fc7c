# docker build -t prm .                      CUDA, with flash-attn
# docker build -t prm --target cpu .
# docker run -p 8000:8000 --shm-size 2g -e PRM_API_KEY -v "$PWD/my-prm:/model:ro" prm

# That of PyPI's torch at the version in constraints.txt: flash-attn is compiled against both.
ARG CUDA=13.0.2

FROM python:3.11-slim-bookworm AS cpu-build
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PATH=/opt/prm/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /src
COPY constraints.txt .
RUN python3 -m venv /opt/prm \
    && pip install -c constraints.txt --index-url "$TORCH_INDEX" --no-deps torch
COPY . .
RUN pip install -c constraints.txt '.[all]'

FROM python:3.11-slim-bookworm AS cpu
RUN useradd --create-home --uid 10001 prm
COPY --from=cpu-build /opt/prm /opt/prm
ENV PATH=/opt/prm/bin:$PATH
USER 10001
WORKDIR /home/prm
EXPOSE 8000
HEALTHCHECK --interval=30s --timeout=10s --start-period=10m \
    CMD ["python", "-c", "import httpx; httpx.get('http://127.0.0.1:8000/health', trust_env=False).raise_for_status()"]
ENTRYPOINT ["prm"]
CMD ["serve", "--model", "/model", "--host", "0.0.0.0"]

FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04 AS cuda-build
# flash-attn is compiled here: each job takes several gigabytes, and each architecture adds to the time.
# These are Ampere with Ada, Hopper, and the two kinds of Blackwell.
ARG MAX_JOBS=4
ARG NVCC_THREADS=2
ARG FLASH_ATTN_CUDA_ARCHS="80;90;100;120"
ENV PATH=/opt/prm/bin:$PATH PIP_NO_CACHE_DIR=1
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY constraints.txt .
RUN python3 -m venv /opt/prm \
    && pip install -c constraints.txt torch ninja packaging psutil setuptools wheel \
    && nvcc --version | grep "release $(python -c 'import torch; print(torch.version.cuda)')," \
    && FLASH_ATTENTION_FORCE_BUILD=TRUE pip install -c constraints.txt --no-build-isolation flash-attn
COPY . .
RUN pip install -c constraints.txt '.[all,flash]'

# torch brings CUDA's libraries itself. Triton builds its launchers with gcc and Python.h when it
# first runs. KubeRay's probes call wget.
FROM nvidia/cuda:${CUDA}-base-ubuntu24.04 AS cuda
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates gcc libc6-dev python3-dev wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 prm
COPY --from=cuda-build /opt/prm /opt/prm
ENV PATH=/opt/prm/bin:$PATH
USER 10001
WORKDIR /home/prm
EXPOSE 8000
HEALTHCHECK --interval=30s --timeout=10s --start-period=10m \
    CMD ["python", "-c", "import httpx; httpx.get('http://127.0.0.1:8000/health', trust_env=False).raise_for_status()"]
ENTRYPOINT ["prm"]
CMD ["serve", "--model", "/model", "--host", "0.0.0.0"]
