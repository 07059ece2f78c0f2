# From the root of the clone:  docker build -f deploy/Dockerfile -t rawproxy .
FROM python:3.12-slim AS build
# The compiler is for the pump, and stays behind in this stage.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev
COPY pyproject.toml setup.py README.md /src/
COPY rawproxy /src/rawproxy
# For a cloud's identity, add aws, google or azure with --build-arg.
ARG EXTRAS=otel,prices,redis
RUN python -m venv /opt/rawproxy && /opt/rawproxy/bin/pip install --no-cache-dir "/src[$EXTRAS]"
RUN /opt/rawproxy/bin/python -c "import rawproxy.pump.compiled"

FROM python:3.12-slim
COPY --from=build /opt/rawproxy /opt/rawproxy
COPY deploy/config.yaml /etc/rawproxy/config.yaml
RUN install -d -o 10001 -g 10001 /var/lib/rawproxy
ENV PATH=/opt/rawproxy/bin:$PATH RAWPROXY_HOST=0.0.0.0
USER 10001:10001
WORKDIR /etc/rawproxy
EXPOSE 8080 9090
ENTRYPOINT ["rawproxy"]
CMD ["serve"]
