# For a head and its workers. Build it with --build-arg JAX=jax for CPU devices.
FROM python:3.13-slim
ARG JAX="jax[cuda13]"
COPY pyproject.toml README.md LICENSE /source/
COPY jax_plugins /source/jax_plugins
COPY pathways_plugin /source/pathways_plugin
RUN pip install --no-cache-dir "$JAX" /source && useradd --create-home --uid 1000 pathways
USER 1000
ENTRYPOINT ["pathways"]
