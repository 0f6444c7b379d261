"""The way to a profile's shared store: its location, and the credentials that the command's environment had."""

import configparser
import importlib.util
import os
from dataclasses import dataclass, field
from pathlib import Path

from llmhelper.documents import read_text
from llmhelper.errors import BadInputError, LlmhelperError
from llmhelper.profile.values import SharedStore
from llmhelper.sharing.folder import Folder
from llmhelper.sharing.objects import ObjectStore
from llmhelper.units import MIB

# The later of two names wins. obstore reads the rest, such as a web identity, from the supervisor's own environment.
_SETTINGS = {
    "AWS_ACCESS_KEY_ID": "access_key_id",
    "AWS_SECRET_ACCESS_KEY": "secret_access_key",
    "AWS_SESSION_TOKEN": "session_token",
    "AWS_DEFAULT_REGION": "region",
    "AWS_REGION": "region",
    "AWS_ENDPOINT": "endpoint",
    "AWS_ENDPOINT_URL": "endpoint",
    "AWS_ENDPOINT_URL_S3": "endpoint",
}


@dataclass(frozen=True)
class StoreAccess:
    setting: SharedStore
    bucket_settings: dict[str, str] = field(default_factory=dict, repr=False)

    def open(self) -> ObjectStore:
        """It does no I/O."""
        if not self.setting.is_bucket:
            return Folder(Path(self.setting.location))
        from llmhelper.sharing.bucket import Bucket

        return Bucket(self.setting.location, self.bucket_settings)


def access_to(setting: SharedStore) -> StoreAccess:
    if not setting.is_bucket:
        return StoreAccess(setting)
    if importlib.util.find_spec("obstore") is None:
        raise LlmhelperError(
            "A bucket needs obstore, which is not installed.", "In the clone: `uv tool install '.[s3]'`."
        )
    variables = {name: value.strip() for name in _SETTINGS if (value := os.environ.get(name, ""))}
    variables = variables if "AWS_ACCESS_KEY_ID" in variables else _in_credentials_file() | variables
    return StoreAccess(setting, {key: variables[name] for name, key in _SETTINGS.items() if name in variables})


def _in_credentials_file() -> dict[str, str]:
    """obstore does not read it, and a service has no other place for a key."""
    path = Path(os.environ.get("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials").expanduser()
    parser, section = configparser.ConfigParser(interpolation=None), os.environ.get("AWS_PROFILE") or "default"
    try:
        parser.read_string(read_text(path, "credentials file", MIB) if path.exists() else "")
    except configparser.Error:  # its message would quote a key
        remedy = "Write `[default]`, and under it `aws_access_key_id = …` and `aws_secret_access_key = …`, once each."
        raise BadInputError(f"{path} is not a credentials file.", remedy) from None
    return {name.upper(): value for name, value in parser.items(section)} if parser.has_section(section) else {}
