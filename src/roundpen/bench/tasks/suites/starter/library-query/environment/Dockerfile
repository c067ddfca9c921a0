ARG ROUNDPEN_BASE=python:3.12-slim
FROM ${ROUNDPEN_BASE}
USER root
ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
RUN (id user || useradd --create-home user) && install -d -o user -g user /app
WORKDIR /app
COPY --chown=user:user app /app
