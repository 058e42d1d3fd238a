"""As much of the Hub as the real client needs to upload and download, large files included."""

import base64
import fnmatch
import hashlib
import json
import re
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

import yaml

from tests.support.server import Server

REPO = r"(?P<repo>[\w.-]+/[\w.-]+)"


@dataclass
class Repo:
    private: bool = False
    branches: dict = field(default_factory=lambda: {"main": {}})
    commits: int = 0
    gated: bool = False  # anyone may list it, and nobody has accepted its conditions


def commit_id(files):
    # Python keeps the hash of bytes, so large files are read once.
    return hashlib.sha1(repr([(n, hash(files[n])) for n in sorted(files)]).encode()).hexdigest()


def reply(value, status=200, **headers):
    headers = {key.replace("_", "-"): value for key, value in headers.items()}
    return status, json.dumps(value).encode(), {"Content-Type": "application/json", **headers}


class Hub(Server):
    token, user = "hf_secretsecretsecret", "account"

    def __init__(self):
        super().__init__()
        self.repos = {}
        self.reset()

    def reset(self):
        self.repos = {k: repo for k, repo in self.repos.items() if not k.startswith(self.user)}
        self.large_files, self.role = {}, "write"
        self.requests.clear()
        self.faults.clear()

    def put(self, repo_id, files):
        self.repos[repo_id] = Repo(branches={"main": dict(files)})

    def files(self, repo_id, branch="main"):
        return self.repos[repo_id].branches[branch]

    def answer(self, request, fault):
        routes = {
            r"/api/whoami-v2": self.whoami,
            r"/api/repos/create": self.create,
            r"/api/validate-yaml": self.validate,
            rf"/api/models/{REPO}(/revision/(?P<revision>.+))?": self.info,
            rf"/api/models/{REPO}/tree/(?P<revision>[^/]+)(/(?P<folder>.+))?": self.tree,
            rf"/api/models/{REPO}/branch/(?P<branch>.+)": self.branch,
            rf"/api/models/{REPO}/preupload/(?P<revision>.+)": self.preupload,
            rf"/api/models/{REPO}/commit/(?P<revision>.+)": self.commit,
            rf"/{REPO}\.git/info/lfs/objects/batch": self.batch,
            r"/large/(?P<oid>\w+)": self.store,
            rf"/{REPO}/resolve/(?P<revision>[^/]+)/(?P<name>.+)": self.resolve,
        }
        is_known = request.headers.get("Authorization") == f"Bearer {self.token}"
        for pattern, handle in routes.items():
            if not (match := re.fullmatch(pattern, urlsplit(request.path).path)):
                continue
            parts = {key: unquote(value) for key, value in match.groupdict().items() if value}
            if (request.command == "POST" or handle == self.whoami) and not is_known:
                return reply({"error": "Invalid credentials"}, 401)
            if "repo" in parts:
                repo = self.repos.get(parts["repo"])
                if repo is None or (repo.private and not is_known):
                    return reply({}, 404, X_Error_Code="RepoNotFound")
                if repo.gated and handle == self.resolve:
                    return reply({}, 403 if is_known else 401, X_Error_Code="GatedRepo")
                known = repo.branches | {commit_id(f): f for f in repo.branches.values()}
                parts["files"] = known.get(parts.get("revision", "main"))
                if parts["files"] is None:
                    return reply({}, 404, X_Error_Code="RevisionNotFound")
            return handle(request, **parts)
        return reply({"error": "no such route"}, 404)

    def whoami(self, request):
        return reply({"name": self.user, "orgs": [], "auth": {"accessToken": {"role": self.role}}})

    def create(self, request):
        asked = json.loads(request.body)
        repo_id = f"{asked['organization']}/{asked['name']}"
        if repo_id in self.repos:
            return reply({"error": "exists"}, 409)
        private = asked.get("private") or asked.get("visibility") == "private"
        self.repos[repo_id] = Repo(private, {"main": {".gitattributes": b"*.safetensors lfs"}})
        return reply({"url": f"{self.url}/{repo_id}"})

    def validate(self, request):
        yaml.safe_load(json.loads(request.body)["content"].split("---")[1])
        return reply({"errors": [], "warnings": []})

    def info(self, request, repo, files, revision=None):
        has_sizes = "blobs=true" in request.path.lower()
        siblings = [
            {"rfilename": n} | ({"size": len(files[n])} if has_sizes else {}) for n in files
        ]
        private = self.repos[repo].private
        return reply(
            {"id": repo, "sha": commit_id(files), "private": private, "siblings": siblings}
        )

    def tree(self, request, repo, files, revision, folder=""):
        return reply(
            [
                {
                    "type": "file",
                    "path": name,
                    "size": len(data),
                    "oid": commit_id({"": data}),
                }
                for name, data in files.items()
                if name.startswith(folder)
            ]
        )

    def branch(self, request, repo, files, branch):
        if branch in self.repos[repo].branches:
            return reply({"error": "exists"}, 409)
        self.repos[repo].branches[branch] = dict(files)
        return reply({})

    def preupload(self, request, files, **_):
        ignored = files.get(".gitignore", b"").decode().split()
        paths = [file["path"] for file in json.loads(request.body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        skipped = {path for pattern in ignored for path in fnmatch.filter(paths, pattern)}
        answers = [
            {"path": p, "uploadMode": mode, "shouldIgnore": p in skipped}
            for p, mode in modes.items()
        ]
        return reply({"files": answers})

    def batch(self, request, **_):
        objects = json.loads(request.body)["objects"]
        for each in objects:
            each["actions"] = {"upload": {"href": f"{self.url}/large/{each['oid']}"}}
        return reply({"transfer": "basic", "objects": objects})

    def store(self, request, oid):
        if hashlib.sha256(request.body).hexdigest() != oid:
            return reply({"error": "wrong contents"}, 400)
        self.large_files[oid] = request.body
        return reply({})

    def commit(self, request, repo, files, revision):
        changed = dict(files)
        for line in map(json.loads, request.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header" and value.get("parentCommit", commit_id(files)) != commit_id(files):
                return reply({"error": "a commit has happened since"}, 412)
            if kind == "file":
                changed[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                changed[value["path"]] = self.large_files[value["oid"]]
            elif kind == "deletedFile":
                del changed[value["path"]]
        is_pr = "create_pr=1" in request.path
        self.repos[repo].branches["refs/pr/1" if is_pr else revision] = changed
        self.repos[repo].commits += 1
        oid = commit_id(changed)
        result = {"commitUrl": f"{self.url}/{repo}/commit/{oid}", "commitOid": oid}
        return reply(
            result | ({"pullRequestUrl": f"{self.url}/{repo}/discussions/1"} if is_pr else {})
        )

    def resolve(self, request, repo, files, revision, name):
        if name not in files:
            return reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit_id(files))
        etag = commit_id({"": files[name]})
        return 200, files[name], {"ETag": f'"{etag}"', "X-Repo-Commit": commit_id(files)}
