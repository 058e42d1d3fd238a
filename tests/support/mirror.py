"""A mirror of OpenAI's release, which serves one folder as every size."""

import threading

from tests.support.server import Server

CUT_SHORT, IGNORE_RANGE, STALL, XML, FLIP = "cut short", "ignore range", "stall", "xml", "flip"
XML_ERROR = b'\xef\xbb\xbf<?xml version="1.0"?><Error><Code>BlobNotFound</Code></Error>'


class Mirror(Server):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.closed = folder, threading.Event()

    def answer(self, request, fault):
        path = self.folder / request.path.rpartition("/")[2]
        if fault == XML or not path.is_file():
            return 200 if fault else 404, XML_ERROR, {}
        data, status = path.read_bytes(), 200
        if fault == FLIP:
            data = data[:-1] + bytes([data[-1] ^ 1])
        if (wanted := request.headers.get("Range")) and fault != IGNORE_RANGE:
            data, status = data[int(wanted.removeprefix("bytes=").rstrip("-")) :], 206
            if not data:
                return 416, b"", {}
        if fault not in (CUT_SHORT, STALL):
            return status, data, {}
        request.send(status, data[: len(data) // 3], {"Content-Length": len(data)})
        if fault == STALL:
            self.closed.wait(30)
        return None

    def close(self):
        self.closed.set()
        super().close()
