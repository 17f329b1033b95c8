"""Runs gcp-storage-emulator on a port, with three things added that Google's service does.

It refuses an upload with `ifGenerationMatch=0` if the object exists, gives the generation with a
download, and keeps an upload's last byte when that is a carriage return. It serves one request at a
time, so each is atomic.
"""

import json
import socketserver
import sys
from http import HTTPStatus

from gcp_storage_emulator import server
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import objects


def generation(storage, request, name):
    try:
        return storage.get_file_obj(request.params["bucket_name"], name)["generation"]
    except NotFound:
        return None


def insert(request, response, storage):
    if request.query.get("uploadType") == ["multipart"]:
        body = server._read_raw_data(request._request_handler)
        boundary = body[: body.index(b"\n")]
        about, content = (part.partition(b"\n\n")[2] for part in body.split(b"\n" + boundary)[:2])
        request._data = {"meta": json.loads(about), "content": content, "content-type": "a/b"}
    name = request.data.get("meta", request.data)["name"]
    if request.query.get("ifGenerationMatch") == ["0"] and generation(storage, request, name):
        response.status = HTTPStatus.PRECONDITION_FAILED
    else:
        objects.insert(request, response, storage)


def download(request, response, storage):
    objects.download(request, response, storage)
    if found := generation(storage, request, request.params["object_id"]):
        response["x-goog-generation"] = found


if __name__ == "__main__":
    ours = {objects.insert: insert, objects.download: download}
    for _, handlers in server.HANDLERS:
        handlers.update({method: ours.get(each, each) for method, each in handlers.items()})
    socketserver.TCPServer.request_queue_size = 256
    server.create_server("127.0.0.1", int(sys.argv[1]), in_memory=True).run()
