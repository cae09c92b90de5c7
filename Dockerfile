FROM python:3.11-slim AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY core core
COPY service service
RUN python -m venv /opt/gradwire && /opt/gradwire/bin/pip install --no-cache-dir -c constraints.txt ".[cluster]"

FROM python:3.11-slim AS cpu
RUN useradd --uid 10001 --create-home gradwire && install -d -o gradwire -m 700 /data /keys
COPY --from=build /opt/gradwire /opt/gradwire
ENV PATH=/opt/gradwire/bin:$PATH GRADWIRE_HOST=0.0.0.0 GRADWIRE_PORT=8000 GRADWIRE_DATA_DIR=/data \
    GRADWIRE_API_KEY_FILE=/keys/api-key
USER 10001
WORKDIR /home/gradwire
VOLUME /data /keys
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['GRADWIRE_PORT'])); c.request('GET', '/readyz'); assert c.getresponse().status == 200"]
ENTRYPOINT ["gradwire"]
CMD ["serve"]

# CUDA's libraries come as wheels. The container runtime brings the driver.
FROM build AS build-gpu
RUN /opt/gradwire/bin/pip install --no-cache-dir -c constraints.txt ".[gpu]"

FROM cpu AS gpu
COPY --from=build-gpu /opt/gradwire /opt/gradwire
ENV GRADWIRE_BACKEND=gpu NVIDIA_DRIVER_CAPABILITIES=compute,utility CUPY_CACHE_DIR=/tmp/cupy

# What a build without --target gives.
FROM cpu
