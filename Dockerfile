# The server, on the CPU. docs/install.md says how to run it.
FROM python:3.11-bookworm AS build
COPY . /source
RUN PREDICTOR_REQUIRE_OPS=1 pip wheel --no-cache-dir --no-deps --wheel-dir /wheels /source

FROM python:3.11-slim-bookworm
# Paddle needs libgomp, and its wheel has none.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=from=build,source=/wheels,target=/wheels \
    pip install --no-cache-dir "$(echo /wheels/predictor-*.whl)[cpu,server]"
# A new volume takes its owner from the folder that it covers.
RUN useradd --create-home --uid 1000 predictor && install -d -o predictor /models
USER 1000
WORKDIR /home/predictor
ENV HF_HOME=/models PREDICTOR_REQUIRE_OPS=1
EXPOSE 8080
HEALTHCHECK --start-period=10m \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/health')"]
ENTRYPOINT ["predictor", "serve", "--host", "0.0.0.0"]
