"""Stand-ins on loopback for Cloud Storage, the Hugging Face Hub and a VM's metadata server."""

import base64
import contextlib
import email
import hashlib
import http.server
import itertools
import json
import re
import threading
import urllib.parse

import google_crc32c


@contextlib.contextmanager
def serve(respond):
    """Yields host:port. `respond(method, path, query, headers, body)` gives a status, a body and headers."""
    mutex = threading.Lock()

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def answer(self):
            url, body = urllib.parse.urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with mutex:
                status, content, headers = respond(
                    self.command, url.path, dict(urllib.parse.parse_qsl(url.query)), self.headers, body
                )
            if not isinstance(content, bytes):
                content, headers = json.dumps(content).encode(), headers | {"Content-Type": "application/json"}
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)

        do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 256

        def handle_error(self, *_):  # Clients get killed here.
            pass

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def _error(status):
    return status, {"error": {"code": status, "message": http.HTTPStatus(status).phrase}}, {}


class Bucket:
    """The part of Cloud Storage's JSON API that gcsfs and tensorstore use, with its conditions on generations."""

    def __init__(self):
        self.objects, self.uploads, self.generations = {}, {}, itertools.count(1)

    def __call__(self, method, path, query, headers, body):
        match = re.fullmatch(r"(?:/upload|/download)?/storage/v1/b/bucket(/o|/storageLayout)?/?(.*)", path)
        if not match:
            return _error(404)
        if match[1] != "/o":
            return 200, {"kind": "storage#bucket", "name": "bucket"}, {}
        if path.startswith("/upload"):
            return self.upload(query, headers, body)
        if not match[2]:
            return 200, self.listing(query.get("prefix", ""), query.get("delimiter")), {}
        name = urllib.parse.unquote(match[2])
        if name not in self.objects:
            return _error(404)
        generation, content = self.objects[name]
        if query.get("ifGenerationMatch", generation) != generation:
            return _error(412)
        if query.get("ifGenerationNotMatch") == generation:
            return 304, b"", {}
        if method == "DELETE":
            del self.objects[name]
            return 204, b"", {}
        if query.get("alt") != "media":
            return 200, self.describe(name), {}
        if not (span := re.fullmatch(r"bytes=(\d*)-(\d*)", headers.get("Range", ""))) or not content:
            return 200, content, {"x-goog-generation": generation}
        start = int(span[1]) if span[1] else max(len(content) - int(span[2]), 0)
        part = content[start : int(span[2]) + 1 if span[1] and span[2] else None]
        where = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
        return 206, part, {"x-goog-generation": generation, "Content-Range": where}

    def upload(self, query, headers, body):
        name = query.get("name")
        if "upload_id" in query:
            name = self.uploads[query["upload_id"]]
        elif query["uploadType"] == "resumable":
            self.uploads[key := str(next(self.generations))] = name or json.loads(body)["name"]
            return 200, b"", {"Location": f"http://{headers['Host']}/upload/storage/v1/b/bucket/o?upload_id={key}"}
        elif query["uploadType"] == "multipart":
            message = email.message_from_bytes(f"Content-Type: {headers['Content-Type']}\n\n".encode() + body)
            details, body = (part.get_payload(decode=True) for part in message.get_payload())
            name = json.loads(details)["name"]
        current = self.objects.get(name, ["0"])[0]
        if query.get("ifGenerationMatch", current) != current:
            return _error(412)
        self.objects[name] = (str(next(self.generations)), body)
        return 200, self.describe(name), {}

    def listing(self, prefix, delimiter):
        rests = {name: name.removeprefix(prefix) for name in sorted(self.objects) if name.startswith(prefix)}
        nested = {name: rest for name, rest in rests.items() if delimiter and delimiter in rest}
        prefixes = sorted({prefix + rest.split(delimiter)[0] + delimiter for rest in nested.values()})
        return {
            "kind": "storage#objects",
            "prefixes": prefixes,
            "items": [self.describe(x) for x in rests if x not in nested],
        }

    def describe(self, name):
        generation, content = self.objects[name]
        checksum = base64.b64encode(google_crc32c.Checksum(content).digest()).decode()
        times = dict.fromkeys(("updated", "timeCreated"), "2027-01-01T00:00:00.000Z")
        return {
            "bucket": "bucket",
            "name": name,
            "size": str(len(content)),
            "generation": generation,
            "crc32c": checksum,
            **times,
        }


class Hub:
    """One repository. `commits` maps each commit to its files, and the last one is `main`."""

    def __init__(self):
        self.commits, self.downloaded, self.gated = {}, [], False

    def push(self, folder, **extra):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = {path.name: path.read_bytes() for path in folder.iterdir()} | extra
        return commit

    def __call__(self, method, path, query, headers, body):
        match = re.fullmatch(r"(?:/api/models)?/owner/model(?:/(revision|tree|resolve)/([^/]+))?/?(.*)", path)
        if not match:
            return 404, {}, {"X-Error-Code": "RepoNotFound"}
        commit = match[2] if match[2] in self.commits else list(self.commits)[-1]
        tags = {name: hashlib.sha1(content).hexdigest() for name, content in self.commits[commit].items()}
        if match[1] == "tree":
            return (
                200,
                [
                    {"type": "file", "path": name, "oid": tag, "size": len(self.commits[commit][name])}
                    for name, tag in tags.items()
                ],
                {},
            )
        if match[1] != "resolve":
            return 200, {"id": "owner/model", "sha": commit, "siblings": [{"rfilename": name} for name in tags]}, {}
        if self.gated:
            return 403, {}, {"X-Error-Code": "GatedRepo"}
        if match[3] not in tags:
            return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", headers.get("Range", "")):
            return 206, self.commits[commit][match[3]][int(span[1]) : int(span[2]) + 1], {}
        self.downloaded += [match[3]] * (method == "GET")
        return 200, self.commits[commit][match[3]], {"X-Repo-Commit": commit, "ETag": f'"{tags[match[3]]}"'}
