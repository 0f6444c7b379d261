"""The server's environment, and the key that llmhelper must show it."""

import os
from pathlib import Path

from llmhelper.errors import BadInputError
from llmhelper.profile.schema import Profile
from llmhelper.units import KIB

# These would change the server behind the profile's back, or are none of its business.
_DROPPED = ("LLAMA_ARG_", "LLAMA_LOG_", "LLAMA_SERVER_SLOTS_DEBUG", "GITHUB_TOKEN", "GH_TOKEN", "NOTIFY_SOCKET")
_KEY_FILE_LIMIT = 256 * KIB
KEY_VARIABLE = "LLMHELPER_API_KEY"


def inherited_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(_DROPPED)}


def server_environment(profile: Profile) -> dict[str, str]:
    return inherited_environment() | profile.env


def api_key(profile: Profile) -> str | None:
    """An inherited LLAMA_API_KEY stays in force: dropping it would leave the server open."""
    if profile.api_key_file:
        return _first_key(profile, profile.api_key_file)
    return os.environ.get("LLAMA_API_KEY", "").split(",")[0] or None


def key_from_environment() -> str | None:
    """For a server that llmhelper did not start."""
    key = (os.environ.get(KEY_VARIABLE) or os.environ.get("LLAMA_API_KEY", "").split(",")[0]).strip()
    if not (key.isascii() and key.isprintable()):
        raise BadInputError(f"The key in {KEY_VARIABLE} is not plain ASCII text.", "Set the variable again.")
    return key or None


def _first_key(profile: Profile, path: Path) -> str:
    try:
        with path.open("rb") as file:
            lines = file.read(_KEY_FILE_LIMIT).split(os.linesep.encode())
    except OSError as error:
        raise profile.error("api_key_file", f"cannot read {path}: {error.strerror}.", "Check the path.") from None
    keys = [(number, line) for number, line in enumerate(lines, 1) if line and not line.startswith(b"#")]
    if not keys:
        raise profile.error("api_key_file", f"{path} holds no key.", "Write one key to a line.")
    for number, key in keys:
        # The server takes each line byte for byte, so no client could match such a key.
        if not (key.isascii() and key.decode().isprintable() and key == key.strip()):
            raise profile.error(
                "api_key_file",
                f"{path}:{number} has a byte-order mark, a carriage return, a stray space or a non-ASCII character.",
                "Save it as plain ASCII with this system's line ends.",
            )
    return keys[0][1].decode()
