# From the repository's root:
#   docker build -f docker/Dockerfile -t tuner:cpu .
#   docker build -f docker/Dockerfile -t tuner:cuda --build-arg DEVICE=cuda .
ARG DEVICE=cpu

FROM python:3.14-slim-bookworm AS cpu

# This base has the compiler that Triton needs.
FROM python:3.14-bookworm AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM ${DEVICE}
# torch's default wheels bring CUDA's libraries. PyTorch's index of CPU wheels leaves them out.
ARG TORCH_INDEX=
RUN env ${TORCH_INDEX:+"PIP_INDEX_URL=$TORCH_INDEX"} \
    pip install --no-cache-dir "torch>=2.16" "torchvision>=0.29"
COPY . /opt/tuner
RUN pip install --no-cache-dir /opt/tuner \
    && install /opt/tuner/docker/node.sh /usr/local/bin/tuner-node \
    && useradd --create-home --uid 1000 tuner \
    && install -d -o tuner -g tuner /runs /study
USER 1000
# KubeRay runs `ray start` directly. Without these settings and this file, a Ray head sends a usage
# report and queries the cloud providers' metadata addresses.
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:1
RUN echo '{}' >/home/tuner/ray_bootstrap_config.yaml
ENV TUNER_HOME=/runs
WORKDIR /study
CMD ["tuner", "--help"]
