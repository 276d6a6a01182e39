ARG BASE=python:3.12-slim-bookworm

FROM ${BASE} AS build
COPY pyproject.toml constraints.txt README.md /source/
COPY app /source/app
COPY mcp_bridge /source/mcp_bridge
RUN python3 -m venv /opt/evex && /opt/evex/bin/pip install --no-cache-dir --constraint /source/constraints.txt /source

FROM ${BASE}
# The uid of the OpenHands image, so that each can write what the other made in the shared workspace.
RUN apt-get update && apt-get install -y --no-install-recommends git && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home openhands \
    && install -d -o 10001 -g 10001 /home/openhands/workspace
COPY --from=build /opt/evex /opt/evex
ENV PATH=/opt/evex/bin:$PATH EVEX_SERVER__HOST=0.0.0.0
USER 10001:10001
EXPOSE 3101
ENTRYPOINT ["evex"]
CMD ["serve"]
