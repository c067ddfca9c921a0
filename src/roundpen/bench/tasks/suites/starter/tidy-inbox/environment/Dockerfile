ARG ROUNDPEN_BASE=python:3.12-slim
FROM ${ROUNDPEN_BASE}
USER root
ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
RUN (id user || useradd --create-home user) && install -d -o user -g user /app
WORKDIR /app
RUN mkdir -p "inbox/old mail/v1.2" && cd inbox \
    && echo a >./-n.txt && echo b >"to do.TXT" && echo c >"Q1 *final*.csv" && echo c >"old mail/copy of Q1.csv" \
    && echo d >"old mail/site.tar.gz" && echo e >"old mail/v1.2/README" && echo f >"old mail/it's here.md" \
    && echo b >"old mail/v1.2/todo.bak" && chown -R user:user .
