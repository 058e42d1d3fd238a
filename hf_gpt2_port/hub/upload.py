"""A model repository on the Hub, through huggingface_hub and its usual login."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, get_token
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

from hf_gpt2_port.errors import NetworkError, UsageError, some
from hf_gpt2_port.hf_folder.card import without_our_claims
from hf_gpt2_port.hf_folder.names import CARD, belongs_to_model
from hf_gpt2_port.hub.client import LOG_IN, talking_to_hub
from hf_gpt2_port.options import UploadOptions
from hf_gpt2_port.plumbing import conversion_json


@dataclass(frozen=True)
class Commit:
    """What a push did."""

    url: str
    private: bool
    removed: list[str]


class Repository:
    """The repository that a folder is pushed to, which may not exist yet."""

    def __init__(self, repo_id: str, options: UploadOptions) -> None:
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo_id, re.ASCII):
            raise UsageError(f"{repo_id!r} is not the name of a repository. Write it USER/REPO.")
        self.repo_id, self.options, self.api = repo_id, options, HfApi()
        self.revision = options.get("revision")

    def check(self) -> ModelInfo | None:
        """Refuse all that can be refused before a byte is sent, and describe what is there."""
        with talking_to_hub(f"push to {self.repo_id}", "write"):
            if not get_token():
                raise NetworkError(
                    f"Could not push to {self.repo_id}: no token was found. {LOG_IN}"
                )
            self._require_write_access(self.api.whoami())
            info = self._info()
        taken = [name for name in _names(info) if belongs_to_model(name) or name == CARD]
        if taken and not self.options.get("replace"):
            raise UsageError(
                f"{self.repo_id} already has {some(taken, 4)}. Pass --replace to replace the "
                "model that is there, or choose another name."
            )
        return info

    def commit(self, files: Mapping[str, Path | bytes]) -> Commit:
        """Replace the repository's model with these files, in one commit."""
        info = self.check()
        stale = [name for name in _names(info) if belongs_to_model(name) and name not in files]
        private = bool(info.private) if info else not self.options.get("public")
        with talking_to_hub(f"push to {self.repo_id}", "write"):
            if info is None:  # not exist_ok: one that appeared meanwhile may be public, or in use
                self.api.create_repo(self.repo_id, private=private)
            if self.revision and not self.revision.startswith("refs/pr/"):
                self.api.create_branch(self.repo_id, branch=self.revision, exist_ok=True)
            if (
                info
                and conversion_json.NAME in _names(info)
                and CARD in _names(info)
                and CARD not in files
            ):
                files = {**files, CARD: self._card_without_claims(info)}
            result = self.api.create_commit(
                self.repo_id,
                [*self._uploaded(files), *map(CommitOperationDelete, stale)],
                commit_message="Upload a GPT-2 model with hf-gpt2-port",
                revision=self.revision,
                create_pr=self.options.get("create_pr"),
                parent_commit=info.sha if info else None,
            )
        return Commit(result.pr_url or result.commit_url, private, stale)

    def _card_without_claims(self, info: ModelInfo) -> bytes:
        card = Path(str(self.api.hf_hub_download(self.repo_id, CARD, revision=info.sha)))
        return without_our_claims(card.read_bytes(), f"The {CARD} of {self.repo_id}")

    def _uploaded(self, files: Mapping[str, Path | bytes]) -> list[CommitOperationAdd]:
        """Send the large files ahead, which is when the Hub says what it would leave out."""
        additions = [CommitOperationAdd(name, contents) for name, contents in files.items()]
        self.api.preupload_lfs_files(
            self.repo_id,
            additions,
            revision=self.revision,
            create_pr=self.options.get("create_pr"),
            free_memory=False,
        )
        # The client would skip these with only a log line, and shows them nowhere else.
        if skipped := [each.path_in_repo for each in additions if each._should_ignore]:
            raise UsageError(
                f"The .gitignore of {self.repo_id} excludes {some(skipped)}, so nothing was "
                "committed. Remove those patterns from it, and push again."
            )
        return additions

    def _info(self) -> ModelInfo | None:
        """Describe the revision or, for a new branch, the one that it will start from."""
        for revision in dict.fromkeys([self.revision, None]):
            try:
                return self.api.model_info(self.repo_id, revision=revision)
            except HfHubHTTPError as error:
                if (
                    not isinstance(error, RepositoryNotFoundError)
                    and error.response.status_code != 404
                ):
                    raise
        return None

    def _require_write_access(self, account: Mapping[str, Any]) -> None:
        if self.options.get("create_pr"):  # anyone may open one
            return
        role = account.get("auth", {}).get("accessToken", {}).get("role")
        if role == "read":
            raise NetworkError(
                f"Could not push to {self.repo_id}: the token is read-only. Use a write token."
            )
        owner = self.repo_id.partition("/")[0]
        owners = [account["name"], *(org["name"] for org in account.get("orgs", []))]
        # A fine-grained token may hide its organisations, so there the Hub has the last word.
        if role == "write" and owner.lower() not in map(str.lower, owners):
            raise NetworkError(
                f"Could not push to {self.repo_id}: {owner} is neither your account nor one of "
                "your organisations. Check the name, or pass --create-pr."
            )


def _names(info: ModelInfo | None) -> list[str]:
    return [file.rfilename for file in info.siblings or ()] if info else []
