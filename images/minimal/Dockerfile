# Python, pip and bash, for an ordinary user. One stage, so that it builds as an E2B template too.
ARG BASE=python:3.12-slim
FROM ${BASE}

USER root
RUN (id user || useradd --create-home --shell /bin/bash user) \
    && install -d -o user -g user /workspace /opt/venv

# The user owns the virtual environment, so `pip install` needs no root.
USER user
ENV PATH=/opt/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    LANG=C.UTF-8 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_CACHE_DIR=1
RUN python3 -m venv /opt/venv
WORKDIR /workspace
