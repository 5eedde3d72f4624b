"""As much of W&B's server as its client needs to make, resume and fill a run."""

import gzip
import http.server
import json
import threading


class WandBServer(http.server.ThreadingHTTPServer):
    """`runs` has each run's rows by its id. An id in `deleted` is refused, as on the site."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.runs, self.configs, self.deleted, self.finished = {}, {}, set(), set()
        self.variables = {
            "WANDB_MODE": "online",
            "WANDB_BASE_URL": f"http://127.0.0.1:{self.server_port}",
            "WANDB_API_KEY": "a" * 40,
            "WANDB__DISABLE_STATS": "true",
            "WANDB__DISABLE_META": "true",
            "WANDB__DISABLE_MACHINE_INFO": "true",
        }
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def delete(self, run):
        del self.runs[run]
        self.deleted.add(run)

    def curve(self, run, name):
        return [(row["step"], row[name]) for row in self.runs[run] if name in row]

    def answer(self, path, request):
        if path.endswith("/file_stream"):
            run = path.split("/")[-2]
            lines = request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            self.runs[run] += map(json.loads, lines)
            self.finished |= {run} if request.get("complete") else set()
            return 200, {}
        given = request.get("variables") or {}
        run = given.get("name") or given.get("id")
        project = {"id": "1", "name": "tests", "entity": {"id": "1", "name": "me"}}
        if "upsertBucket" in request["query"]:
            if run in self.deleted:
                return 409, {"errors": [{"message": f"{run} was previously created and deleted"}]}
            self.runs.setdefault(run, [])
            self.configs.setdefault(run, {}).update(json.loads(given.get("config") or "{}"))
            bucket = {"id": run, "name": run, "displayName": run, "project": project}
            return 200, {"data": {"upsertBucket": {"bucket": bucket}}}
        if "createRunFiles" in request["query"]:
            url = self.variables["WANDB_BASE_URL"]
            files = [{"name": name, "uploadUrl": f"{url}/upload"} for name in given["files"]]
            return 200, {"data": {"createRunFiles": {"uploadHeaders": [], "files": files}}}
        if "RunResumeStatus" in request["query"]:
            return 200, {"data": {"model": project | {"bucket": self._status(run)}}}
        viewer = {"id": "1", "entity": "me", "username": "me", "flags": "{}"}
        return 200, {"data": {"viewer": viewer, "serverInfo": {"features": []}}}

    def _status(self, run):
        if (rows := self.runs.get(run)) is None:
            return None
        return {
            "id": run,
            "name": run,
            "summaryMetrics": json.dumps({k: v for row in rows for k, v in row.items()}),
            "historyLineCount": len(rows),
            "eventsLineCount": 0,
            "logLineCount": 0,
            "historyTail": json.dumps([json.dumps(row) for row in rows[-1:]]),
            "eventsTail": "[]",
            "config": "{}",
            "wandbConfig": '{"t": {}}',
        }


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        status, answer = self.server.answer(self.path, json.loads(body))
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass
