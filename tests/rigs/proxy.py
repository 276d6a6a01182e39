"""A loopback relay that counts requests, can drop connections, and balances over several targets."""

import asyncio
import re
import socket
import socketserver
import threading
from collections import deque
from contextlib import suppress
from urllib.parse import urlsplit

_REQUEST = re.compile(rb"^([A-Z]+ /\S*) HTTP/1.1\r\n")


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 512

    def __init__(self, *target_urls):
        super().__init__(("127.0.0.1", 0), _Relay)
        self._ports = deque(urlsplit(url).port for url in target_urls)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.requests = []
        self.open = set()
        self.on_request = lambda line: None  # called before the request is passed on
        self.rewrite = bytes  # changes what passes in either direction, and must keep its length
        self.cut_after = None  # given a request line, says whether to hang up on the sender once it is passed on

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.shutdown()
        self.drop_all()
        self.server_close()

    def add(self, url):
        self._ports.append(urlsplit(url).port)

    def connect(self):
        """To the next target that answers."""
        self._ports.rotate()
        for port in list(self._ports):
            with suppress(OSError):
                return socket.create_connection(("127.0.0.1", port))
        raise ConnectionRefusedError

    async def falls_silent(self, for_sec, tries=5):
        """Whether there comes a stretch this long with no request."""
        for _ in range(tries):
            before = len(self.requests)
            await asyncio.sleep(for_sec)
            if len(self.requests) == before:
                return True
        return False

    def drop_all(self):
        for connection in list(self.open):
            _hang_up(connection)


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, client = self.server, self.request
        with suppress(OSError), proxy.connect() as upstream:
            for end in (client, upstream):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            proxy.open.add(client)
            threading.Thread(target=_pass_back, args=(proxy, upstream, client), daemon=True).start()
            line = ""
            try:
                while data := client.recv(1 << 20):
                    if request := _REQUEST.match(data):
                        proxy.requests.append(line := request[1].decode())
                        proxy.on_request(line)
                    cut = data.endswith(b"}") and proxy.cut_after and proxy.cut_after(line)
                    if cut:
                        _hang_up(client)
                    upstream.sendall(proxy.rewrite(data))
                    if cut:
                        upstream.recv(1, socket.MSG_PEEK)  # stay until the server has dealt with it
            finally:
                proxy.open.discard(client)
                _hang_up(upstream)


def _pass_back(proxy, upstream, client):
    with suppress(OSError):
        while data := upstream.recv(1 << 20):
            client.sendall(proxy.rewrite(data))
    _hang_up(client)
    _hang_up(upstream)


def _hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
