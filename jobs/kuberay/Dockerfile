# From the root of the checkout: docker build -f jobs/kuberay/Dockerfile -t reprise .
FROM python:3.11-slim

# Triton compiles its launchers with gcc, and KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/reprise
COPY pyproject.toml constraints.txt README.md ./
COPY conf conf
COPY drafters drafters
COPY kernels kernels
COPY pipeline pipeline
COPY reprise reprise
RUN pip install --no-cache-dir --constraint constraints.txt .
COPY jobs jobs

RUN useradd --create-home --uid 1000 reprise
USER reprise
WORKDIR /home/reprise
# Without this file, a Ray head asks the clouds' metadata addresses where it runs, even with usage statistics off.
RUN echo '{}' > ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0
