"""The dashboard's HTTP server. It filters requests, as optuna-dashboard has no read-only mode."""

import ipaddress
import re
import socket
from collections.abc import Callable, Collection, Iterable
from socketserver import TCPServer, ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from tuner.errors import InputError
from tuner.report.dashboard.middleware import DashboardApplication
from tuner.report.figures.context import FigureContext
from tuner.store.database import Database

_HOST_HEADER = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?")


def is_loopback(host: str) -> bool:
    """Return whether `host` is "localhost" or a loopback IP address."""
    address = _parse_ip_address(host)
    return address.is_loopback if address else host == "localhost"


def is_allowed_host(host_header: str, bind_host: str, allowed_hosts: Collection[str] = ()) -> bool:
    """Return whether `host_header` names this server on `bind_host`, or is in `allowed_hosts`.

    This prevents DNS rebinding. Rebinding needs a host name, so a server that is open to the
    network accepts any IP address, and the machine's name.
    """
    if not (match := _HOST_HEADER.fullmatch(host_header.lower())):
        return False
    host, bind_host = match[1] or match[2], bind_host.lower()
    if is_loopback(host) or host == bind_host or host in allowed_hosts:
        return True
    return not is_loopback(bind_host) and (
        bool(_parse_ip_address(host)) or host == socket.gethostname().lower()
    )


def add_request_filter(
    app: WSGIApplication, bind_host: str, allowed_hosts: Collection[str]
) -> WSGIApplication:
    """Wrap `app` to reject unknown Host headers with 403 and methods other than GET with 405."""

    def filtered_app(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        headers = [("Content-Type", "application/json"), ("Allow", "GET")]
        if not is_allowed_host(environ.get("HTTP_HOST", ""), bind_host, allowed_hosts):
            start_response("403 Forbidden", headers)
            return [
                b'{"reason": "Unknown host name; start tuner dashboard with --allow-host NAME."}'
            ]
        if environ["REQUEST_METHOD"] != "GET":
            start_response("405 Method Not Allowed", headers)
            return [b'{"reason": "This dashboard is read-only, so nothing was changed."}']
        # optuna-dashboard fails on a request for its script that lacks this header.
        return app({"HTTP_ACCEPT_ENCODING": "identity"} | environ, start_response)

    return filtered_app


def _parse_ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


class _RequestHandler(WSGIRequestHandler):
    timeout = 60

    def log_message(self, *_: Any) -> None:
        """Log nothing: the page polls every few seconds."""


class DashboardServer(ThreadingMixIn, WSGIServer):
    """Listens on construction and responds during `serve_forever`. Port 0 selects a free port."""

    daemon_threads = True

    def __init__(
        self,
        database: Database,
        load_context: Callable[[str], FigureContext | None],
        host: str,
        port: int,
        allowed_hosts: Collection[str] = (),
    ) -> None:
        for name in allowed_hosts:
            if not re.fullmatch(r"[\w.-]+", name):
                raise InputError(
                    f"--allow-host is {name!r}; give a host name without a scheme, port or "
                    "wildcard, such as tuner.example.org"
                )
        self.host, self._app = host, DashboardApplication(database, load_context)
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _RequestHandler)
        except OSError as error:
            raise InputError(
                f"cannot listen on {host}, port {port} ({error.strerror}); "
                "give another --port, or an address of this machine as --host"
            ) from None
        self.set_app(add_request_filter(self._app, host, {name.lower() for name in allowed_hosts}))

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"http://{host}:{self.server_port}/"

    def server_bind(self) -> None:
        """Bind without the reverse DNS lookup of the base class."""
        TCPServer.server_bind(self)
        self.server_name, self.server_port = self.host, self.server_address[1]
        self.setup_environ()

    def server_close(self) -> None:
        super().server_close()
        self._app.close()
