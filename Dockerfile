# To pin the base by digest, pass --build-arg BASE=debian@sha256:...
ARG BASE=debian:12-slim

FROM ${BASE} AS system
# The uid is the OpenHands image's, so that each can write what the other made in the shared workspace.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates git python3 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home --no-log-init openhands \
    && install -d -o 10001 -g 10001 /home/openhands/workspace

FROM system AS tools
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv && rm -rf /var/lib/apt/lists/*

FROM tools AS build
COPY . /source
RUN python3 -m venv /opt/evex \
    && /opt/evex/bin/pip install --no-cache-dir --constraint /source/constraints.txt /source \
    && /opt/evex/bin/pip uninstall --yes pip setuptools

FROM system
COPY --from=build /opt/evex /opt/evex
ENV PATH=/opt/evex/bin:/usr/local/bin:/usr/bin:/bin HOME=/home/openhands LANG=C.UTF-8 EVEX_SERVER__HOST=0.0.0.0
USER 10001:10001
EXPOSE 3101
HEALTHCHECK --interval=15s --timeout=5s --start-period=20s CMD ["python3", "-I", "-c", \
    "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.getenv('EVEX_SERVER__PORT', 3101))); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["evex"]
CMD ["serve"]
