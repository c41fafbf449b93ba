"""Connecting to Ray: the caller's connection, a cluster, or a local instance."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import ray

from tuner.cluster import ray_compat
from tuner.cluster.local_node import LOCAL_ENVIRONMENT, LocalNode
from tuner.errors import InputError, StudyError
from tuner.spec.schema import Resources


@contextmanager
def start_local_ray(cpus: int | None = None, gpus: int | None = None) -> Iterator[None]:
    """Start a private Ray instance with `cpus` and `gpus` (None for all), and connect to it."""
    with (
        LocalNode(Resources(cpus=cpus, gpus=gpus), prestart_workers=False) as node,
        connect_to_ray(node),
    ):
        yield


@contextmanager
def connect_to_ray(target: str | LocalNode | None) -> Iterator[None]:
    """Connect to a cluster's address or to a local node, unless this process is connected already.

    Raises:
        InputError: If the address is neither HOST:PORT nor "auto".
        StudyError: If the cluster is unreachable or rejects the token.
    """
    if target is None or ray.is_initialized():
        yield
    elif isinstance(target, LocalNode):
        with (
            ray_compat.override_environment(LOCAL_ENVIRONMENT),
            ray_compat.connect_to_loopback(target.address),
        ):
            yield
    else:
        try:
            _join_cluster(target)
            yield
        finally:
            ray.shutdown()


def make_authentication_error(address: str) -> StudyError:
    """Return the error for a cluster that rejected the token."""
    return StudyError(
        f"authentication to {address} failed; set RAY_AUTH_MODE=token, and set RAY_AUTH_TOKEN "
        "to the cluster's token or write it to ~/.ray/auth_token"
    )


def _join_cluster(address: str) -> None:
    if address.startswith("http"):
        raise InputError(f"--address is {address}; use tuner submit, or give HOST:6379")
    try:
        if address != "auto":
            # Ray would retry an unreachable address for minutes.
            socket.create_connection(_parse_address(address), timeout=5).close()
        ray_compat.init_ray(address=address)
    except ray.exceptions.AuthenticationError:
        raise make_authentication_error(address) from None
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        reason = " ".join(str(error).split())[:300].rstrip(".")
        raise StudyError(
            f"cannot connect to Ray at {address}: {reason}; check --address, "
            "and run this command on a node of the cluster or use tuner submit"
        ) from None


def _parse_address(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and not parts.path:
            return parts.hostname, parts.port
    raise InputError(f"--address is {address}; expected the head node's HOST:PORT, or auto")
