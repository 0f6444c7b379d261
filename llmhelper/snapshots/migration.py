"""Take over what llmhelper 0.1.0 stored under an identity that counted neutral flags too."""

from dataclasses import replace

from llmhelper.digests import digest_of
from llmhelper.server.slot_file import tokens_in
from llmhelper.snapshots.index import key_for
from llmhelper.snapshots.saves import Saves, automatic_name
from llmhelper.snapshots.snapshot import snapshot_from
from llmhelper.snapshots.store import CONVERSATION_MARK, GATEWAY_MARK, SnapshotStore, gateway_prefix


def migrate(store: SnapshotStore, released: str, identity: str) -> None:
    """Only names change, one at a time, so a migration that is cut off goes on at the next start."""
    for key in store.sizes():
        if key.startswith(gateway_prefix(released)):
            if snapshot := snapshot_from(key, 0, store.read_note(key)):
                store.rename(key, key_for(identity, gateway_prefix(identity), snapshot.tenant, snapshot.tokens))
        elif not key.startswith((GATEWAY_MARK, CONVERSATION_MARK)) and (file := store.file_of(key)):
            tokens = tokens_in(file)
            if key == digest_of([released, tokens]):
                store.rename(key, digest_of([identity, tokens]))
    saves = Saves(store)
    for save in (each for each in saves.all() if each.identity == released):
        name = automatic_name(save.server, identity) if save.automatic else save.name
        saves.rename(save, replace(save, name=name, identity=identity))
