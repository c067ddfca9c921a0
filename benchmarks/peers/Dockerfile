# The data image with SWE-ReX's server in it. Stirrup needs root to write to its workspace.
FROM roundpen-data
COPY wheels /tmp/wheels
RUN pip install --quiet --no-index --find-links /tmp/wheels swe-rex
USER root
