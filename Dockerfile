FROM python:3.12-slim-trixie

# What upstream's CPU builds of llama-server link to. Their versions follow the base image's.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home llmhelper \
    && install --directory --owner llmhelper --mode 0700 /data

WORKDIR /src
COPY . .
RUN python -m venv /opt/uv \
    && /opt/uv/bin/pip install --no-cache-dir uv==0.13.15 \
    && UV_PROJECT_ENVIRONMENT=/opt/llmhelper /opt/uv/bin/uv sync --locked --extra s3 --no-dev --no-editable --no-cache \
    && rm -rf /opt/uv

ENV PATH=/opt/llmhelper/bin:$PATH LLMHELPER_HOME=/data
USER 1000
WORKDIR /data
# Builds, models, snapshots, keys and usage.
VOLUME /data
EXPOSE 8080

# The first start downloads a build and the model.
HEALTHCHECK --interval=30s --timeout=10s --start-period=30m CMD ["llmhelper", "status", "--check"]
ENTRYPOINT ["llmhelper"]
CMD ["start", "/config/profile.yaml", "--foreground"]
