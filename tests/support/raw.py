"""HTTP by hand, for requests that no well-behaved client would send."""

import contextlib
import http.client
import socket


def connect(port):
    return socket.create_connection(("127.0.0.1", port), timeout=60)


def head(method, target, **headers):
    lines = [f"{method} {target} HTTP/1.1", "Host: test"]
    lines += [f"{name.replace('_', '-')}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", ""]).encode("latin-1")


def answer_on(connection):
    """The status and the body."""
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, response.read()


def send(port, method, target, body=b"", **headers):
    with connect(port) as connection:
        connection.sendall(head(method, target, Content_Length=len(body), **headers) + body)
        return answer_on(connection)


def stalled_upload(port, size, **headers):
    """A connection that has sent all but the last byte of a body."""
    connection = connect(port)
    with contextlib.suppress(ConnectionError):
        connection.sendall(head("POST", "/v1/chat/completions", Content_Length=size, **headers) + b" " * (size - 1))
    return connection


def is_closed(connection):
    connection.setblocking(False)
    try:
        return connection.recv(1) == b""
    except BlockingIOError:
        return False
    except ConnectionError:
        return True
