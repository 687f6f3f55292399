# An image for volunteers. docs/gpus.md says how to build and run it.
FROM python:3.12-slim
# cu130 for an RTX 20xx or later with driver 580, cu126 for older cards and drivers, or cpu.
ARG TORCH_BUILD=cu126
# torch.compile needs the compilers.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir "torch==2.13.0+${TORCH_BUILD}" --index-url "https://download.pytorch.org/whl/${TORCH_BUILD}"
COPY pyproject.toml README.md LICENSE /src/
COPY configs /src/configs
COPY dht /src/dht
COPY peer /src/peer
RUN pip install --no-cache-dir /src && rm -rf /src
# The peer's folder and its downloads are all under this home, so one volume keeps its work.
RUN useradd --create-home --home-dir /data peer
USER peer
WORKDIR /data
VOLUME /data
ENTRYPOINT ["diloco-peer"]
CMD ["--help"]
