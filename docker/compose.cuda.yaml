# Add to compose.yaml, for one worker with all the machine's NVIDIA GPUs.
services:
  worker:
    image: tuner:cuda
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args: {DEVICE: cuda}
    command: [tuner-node, "--address=head:6379"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
