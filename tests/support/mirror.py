"""A mirror of OpenAI's release, which serves one folder as every size.

Like Azure's service version 2009-09-19, it ignores a range that has no end.
"""

import re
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
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))
        if wanted and fault != IGNORE_RANGE:
            data, status = data[int(wanted[1]) : int(wanted[2]) + 1], 206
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
