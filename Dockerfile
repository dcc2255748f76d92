# For a head and its workers. Build it with --build-arg JAX=jax for CPU devices.
FROM python:3.13-slim
# NCCL loads these for InfiniBand and RoCE, and falls back to TCP in silence without them.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
# Some clusters, such as GKE, mount NVIDIA's driver there and do not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib
ARG JAX="jax[cuda13]"
COPY pyproject.toml README.md LICENSE /source/
COPY jax_plugins /source/jax_plugins
COPY pathways_plugin /source/pathways_plugin
RUN pip install --no-cache-dir "$JAX" /source && useradd --create-home --uid 1000 pathways
USER 1000
ENTRYPOINT ["pathways"]
