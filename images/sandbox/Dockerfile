# The image that sandboxes run in; `emberd image build` makes it. The agent and the user's passwd
# entry are mounted when a container is made, so nothing here depends on emberd's version.
ARG BASE=python:3.11-slim
FROM ${BASE}

USER 0
COPY prepare.py /prepare.py
RUN python3 -I /prepare.py && rm /prepare.py
USER 65534:65534
CMD ["python3"]
