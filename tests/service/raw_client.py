"""A connection that sends just the bytes that it is given."""

import http.client
import json
import socket


class Wire:
    def __init__(self, server):
        self.server = server
        self.socket = socket.create_connection(
            ("127.0.0.1", int(server.url.rpartition(":")[2])), 30
        )
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.send, self.file = self.socket.sendall, self.socket.makefile("rb")

    def reply(self):
        status = int(self.file.readline().split()[1])
        self.headers = http.client.parse_headers(self.file)
        return status, self.file.read(int(self.headers.get("content-length", 0)))

    def result(self):
        status, content = self.reply()
        assert status == 200, content
        return json.loads(content)["outputs"]["result"]["data"]

    def close(self):
        self.file.close()
        self.socket.close()
