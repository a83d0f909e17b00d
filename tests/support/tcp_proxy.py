"""A loopback TCP proxy that a test can disconnect, and whose upstream address can change."""

import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit


class TcpProxy:
    def __init__(self, get_upstream_url):
        """`get_upstream_url` is a function, since a restarted bot gets a new port."""
        self._get_upstream_url = get_upstream_url
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.is_disconnected = False
        # The first request that contains each of these strings is forwarded, and its response is dropped.
        self.drop_responses_to = set()
        self._sockets = []
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def drop_connections(self):
        self.is_disconnected = True
        _shutdown_sockets(*self._sockets)

    def allow_connections(self):
        self.is_disconnected = False

    def close(self):
        self.drop_connections()
        _shutdown_sockets(self._listener)
        for connection in (self._listener, *self._sockets):
            connection.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                self._sockets.append(client_socket := self._listener.accept()[0])
                threading.Thread(target=self._forward_requests, args=[client_socket], daemon=True).start()

    def _forward_requests(self, client_socket):
        with suppress(OSError):
            upstream_socket = socket.create_connection(("127.0.0.1", urlsplit(self._get_upstream_url()).port))
            self._sockets.append(upstream_socket)
            drop_response = threading.Event()
            threading.Thread(
                target=self._forward_responses,
                args=[upstream_socket, client_socket, drop_response],
                daemon=True,
            ).start()
            while not self.is_disconnected and (data := client_socket.recv(1 << 16)):
                if matched := {marker for marker in self.drop_responses_to if marker.encode() in data}:
                    self.drop_responses_to -= matched
                    drop_response.set()
                upstream_socket.sendall(data)
            _shutdown_sockets(upstream_socket)
        _shutdown_sockets(client_socket)

    def _forward_responses(self, upstream_socket, client_socket, drop_response):
        with suppress(OSError):
            while (data := upstream_socket.recv(1 << 16)) and not drop_response.is_set():
                client_socket.sendall(data)
        _shutdown_sockets(client_socket, upstream_socket)


def _shutdown_sockets(*connections):
    for connection in connections:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
