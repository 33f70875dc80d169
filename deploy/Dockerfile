# From the repository's root: make image IMAGE=REGISTRY/gpu-rightsizer:0.1.0
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
# Optional parts to include, with commas between them: the extras of pyproject.toml.
ARG EXTRAS=""
COPY . /src
# tzdata gives `serve --time-zone` its zones on a base image that has none.
RUN python -m venv /opt/gpu-rightsizer \
    && /opt/gpu-rightsizer/bin/pip install --no-cache-dir --constraint /src/requirements.lock \
        "/src${EXTRAS:+[$EXTRAS]}" tzdata \
    && chmod -R a+rX /opt/gpu-rightsizer

FROM ${BASE}
COPY --from=build /opt/gpu-rightsizer /opt/gpu-rightsizer
# Any UID can run it. It writes only to /tmp and to the store, so the root can be read-only.
ENV PATH=/opt/gpu-rightsizer/bin:$PATH \
    HOME=/tmp \
    PYTHONDONTWRITEBYTECODE=1 \
    PYTHONUNBUFFERED=1
WORKDIR /
# A number, since runAsNonRoot cannot check a name.
USER 65532:65532
ENTRYPOINT ["recommend"]
