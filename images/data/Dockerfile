# The minimal image with the usual libraries for data analysis. One stage, so that it builds as an E2B template too.
ARG BASE=python:3.12-slim
FROM ${BASE}

USER root
RUN (id user || useradd --create-home --shell /bin/bash user) \
    && install -d -o user -g user /workspace /opt/venv
COPY --chown=user:user . /tmp/context
# A small font for Chinese, Japanese and Korean labels. A build without a network gets it from base.sh.
RUN if [ ! -d /tmp/context/wheels ] && command -v apt-get; then \
        apt-get update && apt-get install --yes --no-install-recommends fonts-wqy-microhei \
        && rm -rf /var/lib/apt/lists/*; \
    fi

# The user owns the virtual environment, so `pip install` needs no root.
USER user
ENV PATH=/opt/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    LANG=C.UTF-8 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_CACHE_DIR=1
# A wheels/ folder in the context stands in for the package index. Importing pyplot builds the font cache,
# which every sandbox would otherwise build for its first chart.
RUN python3 -m venv /opt/venv \
    && if [ -d /tmp/context/wheels ]; then export PIP_NO_INDEX=1 PIP_FIND_LINKS=/tmp/context/wheels; fi \
    && pip install --requirement /tmp/context/requirements.txt \
    && rm -rf /tmp/context \
    && python -c "import matplotlib.pyplot"
WORKDIR /workspace
