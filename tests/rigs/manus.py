"""A loopback Manus server, and what the tests of approvals share."""

import json
import secrets
import threading
import time
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from evex.core.consent import Cost
from evex.manus.rules.approvals import Envelope, Proposal, Scope

KEY = "marker-manus-key"
CONSENT = {"allow_remote_egress": True, "data_classification": "public"}
PAID = {**CONSENT, "estimated_cost": 0.3}

_WRITES = {"task.create": 10, "task.sendMessage": 10, "task.stop": 40, "task.confirmAction": 40}
_PER_MINUTE = {**_WRITES, "task.detail": 100, "task.list": 100, "task.listMessages": 100}


class Refusal(Exception):
    pass


class Task:
    def __init__(self, title):
        self.id = secrets.token_hex(11)
        self.title = title
        self.events = []
        self.later = []  # one of these happens after each read of the messages
        self.state = "running"
        self.background = False
        self.awaited = None
        self.step_ms = 1
        self.as_time = int  # or `str`, as some clients have seen
        self._now = 1_800_000_000_000

    def add(self, type, **payload):
        self._now += self.step_ms
        event = {"id": secrets.token_hex(8), "type": type, "timestamp": self.as_time(self._now), type: payload}
        self.events.append(event)

    def status(self, state, **more):
        self.state = state
        self.add("status_update", agent_status=state, brief=state, **more)

    def answer(self, text, **more):
        self.add("assistant_message", content=text, **more)
        self.status("stopped")

    def wait_for(self, type):
        self.awaited = secrets.token_hex(8)
        detail = {"waiting_for_event_id": self.awaited, "waiting_for_event_type": type}
        self.status("waiting", status_detail={**detail, "waiting_description": "marker-description"})

    def detail(self):
        shown = {"id": self.id, "title": self.title, "status": self.state, "credit_usage": 7}
        return {**shown, "has_running_background_jobs": True} if self.background else shown


class ManusServer:
    """Follows the published API v2, its rate limits included.

    `work(task, text)` is what Manus does with a message or a decision. `faults[verb]` lists what befalls the next
    requests: a status, with which one is refused unread; "vanish", which drops the connection unread; or a function,
    which is called once the request has taken effect and returns a status, "vanish" or None for the real answer.
    """

    def __init__(self):
        self.tasks = {}
        self.requests = []
        self.request_ids = []
        self.faults = defaultdict(list)
        self.work = lambda task, text: task.answer(f"answer to: {text}")
        self.receive = self.take
        self.over_limit = 0
        self._times = defaultdict(list)
        self._lock = threading.Lock()

    def __enter__(self):
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.manus = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._http.shutdown()
        self._http.server_close()

    def config(self, root, folder, cap=100, **account):
        """The settings that point EVEX here. The key file goes in `folder`."""
        (key := folder / "manus-key").write_text(KEY + "\n")
        key.chmod(0o600)
        manus = {
            "enabled": True,
            "credentialFile": str(key),
            "baseUrl": self.url,
            "allowDevelopmentBaseUrl": True,
            "acknowledgeAccountDefaultCapabilities": True,
            "accountCapabilityProfile": "review-1",
            "pollSec": 0.01,
            **account,
        }
        egress = {"enabled": True, "allowedAgents": ["manus"], "allowedRoots": [str(root)]}
        policy = {"remoteEgress": {**egress, "allowedDataClasses": ["public", "internal"]}}
        if cap:
            policy["cumulativeRemoteCost"] = {"currency": "USD", "maxReservedCents": cap}
        return {"agents": {"manus": manus, "codex": {"enabled": False}, "claude": {"enabled": False}}, "policy": policy}

    @property
    def task(self):
        return list(self.tasks.values())[-1]

    @property
    def posts(self):
        return [verb for verb, _ in self.requests if verb in _WRITES]

    def last(self, verb):
        return [fields for each, fields in self.requests if each == verb][-1]

    def take(self, task, text):
        task.add("user_message", content=text, message_type="text")
        task.status("running")
        self.work(task, text)

    def serve(self, method, verb, key, fields):
        with self._lock:
            self.requests.append((verb, fields))
            fault = self.faults[verb].pop(0) if self.faults[verb] else None
            if fault and not callable(fault):
                return fault, {}
            try:
                self._admit(method, verb, key)
                reply = getattr(self, "_" + verb.removeprefix("task."))(fields)
            except Refusal as refusal:
                return refusal.args[0], {}
        return (fault and fault()) or 200, reply

    def _admit(self, method, verb, key):
        if key != KEY:
            raise Refusal(403)
        if verb not in _PER_MINUTE or (method == "POST") != (verb in _WRITES):
            raise Refusal(404)
        self._times[verb] = [*(at for at in self._times[verb] if at > time.monotonic() - 60), time.monotonic()]
        if len(self._times[verb]) > _PER_MINUTE[verb]:
            self.over_limit += 1
            raise Refusal(429)

    def _named(self, fields):
        if fields["task_id"] not in self.tasks:
            raise Refusal(404)
        return self.tasks[fields["task_id"]]

    def _create(self, fields):
        task = Task(fields.get("title"))
        self.tasks[task.id] = task
        self.receive(task, fields["message"]["content"])
        return {"task_id": task.id, "task_title": task.title, "task_url": f"{self.url}/app/{task.id}"}

    def _sendMessage(self, fields):
        self.receive(task := self._named(fields), fields["message"]["content"])
        return {"task_id": task.id}

    def _confirmAction(self, fields):
        task = self._named(fields)
        if confirmed := task.state == "waiting" and fields["event_id"] == task.awaited:
            task.status("running")
            self.work(task, json.dumps(fields["input"]))
        return {"task_id": task.id, "confirmed": confirmed}

    def _stop(self, fields):
        (task := self._named(fields)).add("user_stop")
        task.state = "stopped"
        return {}

    def _detail(self, fields):
        return {"task": self._named(fields).detail()}

    def _list(self, fields):
        return _page("data", [task.detail() for task in self.tasks.values()], fields)

    def _listMessages(self, fields):
        task = self._named(fields)
        page = _page("messages", task.events, fields)
        if task.later:
            task.later.pop(0)()
        return {"task_id": task.id, **page}


def _page(name, oldest_first, fields):
    if not 1 <= (limit := int(fields.get("limit", 50))) <= 200:
        raise Refusal(400)
    end = int(fields.get("cursor", len(oldest_first)))
    start = max(0, end - limit)
    more = {"has_more": True, "next_cursor": str(start)} if start else {"has_more": False}
    return {name: oldest_first[start:end][::-1], **more}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        manus, url = self.server.manus, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        fields = json.loads(body) if body else dict(parse_qsl(url.query))
        status, reply = manus.serve(
            self.command, url.path.removeprefix("/v2/"), self.headers["x-manus-api-key"], fields
        )
        if status == "vanish":
            return
        manus.request_ids.append(request_id := f"req_{secrets.token_hex(8)}")
        if status != 200:
            codes = {400: "invalid_argument", 403: "permission_denied", 404: "not_found", 429: "rate_limited"}
            said = f"request {request_id} about {fields.get('task_id')} with {KEY} failed"
            reply = {"error": {"code": codes.get(status, "internal"), "message": said}}
        content = json.dumps({"ok": status == 200, "request_id": request_id, **reply}).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("content-length", str(len(content)))
            if status == 307:
                self.send_header("location", f"{manus.url}/v2/elsewhere")
            self.end_headers()
            self.wfile.write(content)

    do_POST = do_GET

    def log_message(self, *details):
        pass


def proposal(text, cost=0.3):
    envelope = Envelope(destination="http://127.0.0.1:9", text=text, terms={"model": "manus-1.6"})
    scope = Scope(
        subject="agent-bridge:delegate_task",
        action="delegate:manus",
        data_classification="public",
        root="/project",
        agent="manus",
        payload_sha256=envelope.digest,
    )
    categories = ("remote_egress", "paid_or_unknown_cost")
    return Proposal(scope=scope, envelope=envelope, categories=categories, cost=Cost(amount=cost))


async def propose(approvals, text, cost=0.3):
    """File a pending request, and return its id."""
    return (await approvals.find_or_request(proposal(text, cost), project="project"))[0].bundle
